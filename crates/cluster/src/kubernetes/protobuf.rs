//! Reads an object's metadata in Kubernetes' protobuf encoding, the answer that costs the API server least.
//!
//! The tags are those of apimachinery's `generated.proto`. Requests stay JSON, which keeps fields that we
//! do not know.

use std::collections::BTreeMap;

use prost::Message;
use tiphys_model::pod::PodView;

use crate::NewPod;
use crate::view::{self, SlimPod, pod_view};

const MAGIC: &[u8] = b"k8s\0";

/// `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "2")]
    object: Option<Object>,
}

/// A `PartialObjectMetadata`, or the beginning of any other object.
#[derive(Message)]
struct Object {
    #[prost(message, tag = "1")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
}

/// A pod that has just been made. A proxy may have answered in JSON. `None` if it is unreadable.
pub fn new_pod(answer: &[u8]) -> Option<NewPod> {
    answer.strip_prefix(MAGIC).map_or_else(|| pod_view(answer).ok(), decode).map(NewPod::from)
}

fn decode(encoded: &[u8]) -> Option<PodView> {
    let Metadata { name, uid, labels, annotations } = Envelope::decode(encoded).ok()?.object?.metadata?;
    let metadata = view::Metadata {
        name: Some(name),
        uid: Some(uid),

        labels,
        annotations: annotations.into(),
        ..Default::default()
    };
    Some(SlimPod::from(metadata).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_encoding_is_read_and_a_broken_answer_is_not() {
        let encoded = b"k8s\0\x12\x08\x0a\x06\x0a\x01a\x2a\x01u";
        for answer in [&encoded[..], br#"{"metadata": {"name": "a", "uid": "u"}}"#] {
            let pod = new_pod(answer).unwrap();
            assert_eq!((&*pod.name, &*pod.uid), ("a", "u"));
        }
        assert!((0..encoded.len()).all(|length| new_pod(&encoded[..length]).is_none()));
    }
}
