//! The features of Argo that Tiphys does not implement. Each is refused by name, never ignored.

/// The record in `fields.txt` that declares a field, the field, and what to call the feature.
pub(super) const REFUSED: &[(&str, &str, &str)] = &[
    ("Template", "plugin", "plugin templates"),
    ("Spec", "executorPlugins", "executor plugins"),
    ("Location", "plugin", "artifact plugins"),
    ("Location", "hdfs", "HDFS artifacts"),
    ("Location", "oss", "OSS artifacts"),
    ("Location", "artifactory", "Artifactory artifacts"),
    ("S3", "roleARN", "S3's roleARN"),
    ("S3Encryption", "kmsEncryptionContext", "S3's kmsEncryptionContext"),
    (
        "ArtifactGC",
        "serviceAccountName",
        "a service account for artifact GC, which uses the artifact's Secrets",
    ),
    ("ArtifactGC", "podMetadata", "podMetadata for artifact GC, which runs no pod"),
    ("WorkflowArtifactGC", "podSpecPatch", "podSpecPatch for artifact GC, which runs no pod"),
    ("ValueFrom", "event", "event bindings"),
    ("Security", "windowsOptions", "Windows containers"),
];

pub(crate) fn refusal(feature: &str) -> String {
    format!("Tiphys does not support {feature}")
}
