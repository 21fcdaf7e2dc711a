//! Numbers that must not be mistaken for each other.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A run. The Workflow's UID points to it, and an archive retry rebinds it.
    RunId(i64)
}
id! {
    /// A part of one run's tree. Unique in the database, and never used again.
    ShardId(i64)
}
id! {
    /// The unit in which shards are assigned to workers.
    Slot(u16)
}
id! {
    /// Rises each time a slot or the leadership changes hands.
    Epoch(i64)
}
id! {
    /// An index into the plan's templates.
    TemplateId(u32)
}
id! {
    /// An index into the plan's sites: the steps, tasks and hooks that call a template.
    SiteId(u32)
}
