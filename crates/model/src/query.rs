//! What an engine asks of the world. A query is not stored: a reloaded engine asks again.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::pod::{PodId, PodRef};
use crate::{Artifact, Node, Path, Text, Time, Values};

/// The worker keeps trying until it has an answer. Trouble with the database or the API server is none.
#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    /// A page of a fan-out's items from index `first` on, in any shard of the run, in order, with their
    /// data. It is empty only if there are no more. Of their large texts, those of `outputs` are read.
    Items { fanout: Path, first: u32, outputs: OutputsRead },
    /// Every row of this shard, with its data. Their large texts are unread.
    Shard,
    /// These unread texts, in the same order.
    Texts(Vec<Text>),
    /// A page of the run's Failed and Error nodes, by depth and then by path, without their data. It is
    /// empty only if there are no more.
    Failures { after: Option<Path> },
    /// A key of a ConfigMap that is labelled as a source of parameters.
    Parameter { namespace: String, name: String, key: String },
    /// An entry of a memoization cache.
    Recall { cache: String, key: String },
    /// Saves one.
    Remember { cache: String, key: String, entry: CacheEntry },
    /// The result that an executor uploaded because it was too large for a termination message.
    Upload(PodId),
    /// Copies logs of an ended pod from its node to where they outlast it.
    KeepLogs { pod: PodRef, logs: Vec<OwedLog> },
}

/// Which outputs of a step something may read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputsRead {
    pub result: bool,
    /// `outputs.parameters` as a whole.
    pub all_parameters: bool,
    pub parameters: BTreeSet<String>,
}

impl OutputsRead {
    pub const ALL: Self = Self { result: true, all_parameters: true, parameters: BTreeSet::new() };

    pub fn has_parameter(&self, name: &str) -> bool {
        self.all_parameters || self.parameters.contains(name)
    }

    /// Those of `outputs`.
    pub fn among<'a>(&self, outputs: &'a mut Values) -> impl Iterator<Item = &'a mut Text> {
        let parameters =
            outputs.parameters.iter_mut().filter(|parameter| self.has_parameter(&parameter.name));
        let result = if self.result { outputs.result.as_mut() } else { None };
        parameters.filter_map(|parameter| parameter.value.as_mut()).chain(result)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct OwedLog {
    pub container: String,
    /// Where it belongs, as the node would record that.
    pub artifact: Artifact,
    /// When the node began. An object with that key that is older is of an earlier run of the node.
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Nodes(Vec<Node>),
    Texts(Vec<Text>),
    /// `None` if the ConfigMap or its key is missing.
    Parameter(Option<String>),
    Recalled(Option<CacheEntry>),
    Remembered,
    Upload(Option<Vec<u8>>),
    /// `archived` are in the repository, and the rest in the database unless there is a reason why not.
    LogsKept {
        archived: Vec<Artifact>,
        trouble: Option<String>,
    },
    /// A definite refusal, such as a ConfigMap without the label or an entry that is too large.
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheEntry {
    pub node_id: String,
    pub outputs: Values,
    pub created_at: Time,
}
