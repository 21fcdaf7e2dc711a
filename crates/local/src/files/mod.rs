//! Kubernetes objects as files, with an API server's rules for versions, UIDs and finalizers.
//!
//! Each object is one JSON file, replaced by a rename. A writer locks the journal, appends the
//! object's key, and only then changes the file, so a watcher misses nothing even if the writer dies
//! in between. The journal's length is the `resourceVersion`.

mod objects;
mod selector;
mod watcher;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tiphys_cluster::{Error, Kind, Preconditions, Result};
use tiphys_model::Time;
use tiphys_model::names::is_object_name;

use crate::{StateDir, list, text, timestamp};

/// Kubernetes' default `terminationGracePeriodSeconds`.
pub(crate) const DEFAULT_GRACE_SECONDS: u64 = 30;

/// Cheap to clone. Its own methods block, and those of [`tiphys_cluster::Objects`] do not.
#[derive(Clone)]
pub struct Files {
    root: Arc<Path>,
}

/// Valid by construction, so it cannot name a file outside the folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// One line of the journal.
#[derive(Serialize, Deserialize)]
struct Entry {
    kind: String,
    namespace: String,
    name: String,
    /// The last state of an object that is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    removed: Option<Value>,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Result<Self> {
        let namespace = if kind.is_namespaced() { valid_name("namespace", namespace)? } else { "" };
        Ok(Self { kind, namespace: namespace.into(), name: valid_name("name", name)?.into() })
    }

    fn not_found(&self) -> Error {
        Error::NotFound(format!("{} {:?} not found", self.kind.plural(), self.name))
    }

    pub fn check(&self, object: &Value, only_if: &Preconditions) -> Result<()> {
        for (field, wanted) in [("uid", &only_if.uid), ("resourceVersion", &only_if.resource_version)] {
            if wanted.as_ref().is_some_and(|wanted| wanted != text(&object["metadata"][field])) {
                return Err(Error::Conflict(format!("{} {:?} has another {field}", self.kind, self.name)));
            }
        }
        Ok(())
    }
}

/// Kubernetes' rule for most names.
pub(crate) fn valid_name<'a>(what: &str, name: &'a str) -> Result<&'a str> {
    if !is_object_name(name) {
        return Err(Error::Rejected(format!(
            "{name:?} is not a valid {what}: it must have at most 253 lower-case letters, digits, '-' or '.', \
             and start and end with a letter or digit"
        )));
    }
    Ok(name)
}

/// The object's `metadata`, made if it is missing.
fn metadata(object: &mut Value) -> Result<&mut serde_json::Map<String, Value>> {
    let metadata = object.as_object_mut().map(|object| object.entry("metadata").or_insert(json!({})));
    metadata
        .and_then(Value::as_object_mut)
        .ok_or_else(|| Error::Rejected("metadata must be an object".into()))
}

impl Files {
    pub fn new(state: &StateDir) -> Self {
        Self { root: state.objects().into() }
    }

    pub(crate) fn path(&self, key: &Key) -> PathBuf {
        self.root.join(key.kind.plural()).join(&key.namespace).join(&key.name)
    }

    fn journal(&self) -> PathBuf {
        self.root.join("journal")
    }

    pub(crate) fn find(&self, key: &Key) -> Result<Option<Value>> {
        let path = self.path(key);
        match fs::read(&path) {
            Ok(bytes) => {
                serde_json::from_slice(&bytes).map(Some).map_err(|cause| trouble(&path, cause.into()))
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(trouble(&path, cause)),
        }
    }

    pub(crate) fn read(&self, key: &Key) -> Result<Value> {
        self.find(key)?.ok_or_else(|| key.not_found())
    }

    /// In order of namespace and name.
    fn keys(&self, kind: Kind, namespace: Option<&str>) -> Result<Vec<Key>> {
        let folder = self.root.join(kind.plural());
        let namespaces = match namespace {
            _ if !kind.is_namespaced() => vec![String::new()],
            Some(namespace) => vec![valid_name("namespace", namespace)?.into()],
            None => names_in(&folder)?,
        };
        let mut keys = Vec::new();
        for namespace in namespaces {
            let names = names_in(&folder.join(&namespace))?;
            keys.extend(names.iter().filter_map(|name| Key::new(kind, &namespace, name).ok()));
        }
        Ok(keys)
    }

    pub(crate) fn insert(
        &self,
        kind: Kind,
        namespace: &str,
        mut object: Value,
        dry_run: bool,
    ) -> Result<Value> {
        let fields = metadata(&mut object)?;
        let field = |name| fields.get(name).map(text).filter(|text| !text.is_empty());
        let name = match (field("name"), field("generateName")) {
            (Some(name), _) => name.to_owned(),
            (None, Some(prefix)) => generate_name(prefix),
            (None, None) => return Err(Error::Rejected("metadata needs a name or a generateName".into())),
        };
        let key = Key::new(kind, namespace, &name)?;
        fields.remove("deletionTimestamp");
        fields.insert("name".into(), name.into());
        fields.insert("uid".into(), uuid::Uuid::new_v4().to_string().into());
        fields.insert("creationTimestamp".into(), timestamp(Time::now()).into());
        fields.insert("generation".into(), 1.into());
        if kind.is_namespaced() {
            fields.insert("namespace".into(), namespace.into());
        }
        object["apiVersion"] = kind.api_version().into();
        object["kind"] = kind.as_str().into();

        let journal = self.lock()?;
        if self.path(&key).exists() {
            return Err(Error::AlreadyExists(format!("{} {:?} already exists", kind.plural(), key.name)));
        }
        if dry_run { Ok(object) } else { self.write(journal, &key, object) }
    }

    /// Reads, changes and writes under the lock. An object that is left as it was keeps its version.
    pub(crate) fn update(&self, key: &Key, change: impl FnOnce(&mut Value) -> Result<()>) -> Result<Value> {
        let journal = self.lock()?;
        let old = self.read(key)?;
        let mut new = old.clone();
        change(&mut new)?;
        if new == old { Ok(new) } else { self.write(journal, key, new) }
    }

    /// Marks the object deleted. It goes once it has no finalizer and, if it is a pod, has stopped.
    pub(crate) fn remove(&self, key: &Key, only_if: &Preconditions, grace: Option<u32>) -> Result<()> {
        self.update(key, |object| {
            key.check(object, only_if)?;
            let own = object["spec"]["terminationGracePeriodSeconds"].as_u64();
            let grace = grace.map(u64::from).or(own).unwrap_or(DEFAULT_GRACE_SECONDS);
            let grace = if is_running(key, object) { grace } else { 0 };
            let metadata = &mut object["metadata"];
            if metadata["deletionGracePeriodSeconds"].as_u64().is_none_or(|earlier| grace < earlier) {
                metadata["deletionTimestamp"] = timestamp(Time::now() + Duration::from_secs(grace)).into();
                metadata["deletionGracePeriodSeconds"] = grace.into();
            }
            Ok(())
        })
        .map(drop)
    }

    fn lock(&self) -> Result<File> {
        let path = self.journal();
        let journal = making_folders(&path, || File::options().create(true).append(true).open(&path));
        journal.and_then(|file| file.lock().map(|()| file)).map_err(|cause| trouble(&path, cause))
    }

    /// The journal's length at a moment when no write was under way.
    fn version(&self) -> Result<u64> {
        Ok(self.lock()?.metadata().map_err(|cause| trouble(&self.journal(), cause))?.len())
    }

    fn write(&self, mut journal: File, key: &Key, mut object: Value) -> Result<Value> {
        if key.kind == Kind::Secret {
            encode_string_data(&mut object)?;
        }
        let path = self.path(key);
        let mut write = || -> io::Result<()> {
            object["metadata"]["resourceVersion"] = (journal.metadata()?.len() + 1).to_string().into();
            let gone = is_gone(key, &object);
            let entry = Entry {
                kind: key.kind.as_str().into(),
                namespace: key.namespace.clone(),
                name: key.name.clone(),
                removed: gone.then(|| object.clone()),
            };
            // The line break comes first, to end a line that a dying writer left unfinished.
            journal.write_all(format!("\n{}", serde_json::to_string(&entry)?).as_bytes())?;
            if gone {
                return fs::remove_file(&path);
            }
            let draft = self.root.join("draft");
            fs::write(&draft, serde_json::to_vec(&object)?)?;
            making_folders(&path, || fs::rename(&draft, &path))
        };
        write().map_err(|cause| trouble(&path, cause))?;
        Ok(object)
    }
}

/// `stringData` is only a way to write a Secret. Those who read one, such as artifact GC, look in `data`.
fn encode_string_data(secret: &mut Value) -> Result<()> {
    let Some(Value::Object(plain)) = secret.as_object_mut().and_then(|fields| fields.remove("stringData"))
    else {
        return Ok(());
    };
    let data = &mut secret["data"];
    if !data.is_object() && !data.is_null() {
        return Err(Error::Rejected("a Secret's data must be an object".into()));
    }
    for (key, value) in plain {
        data[key] = BASE64_STANDARD.encode(text(&value)).into();
    }
    Ok(())
}

/// Whether it is a pod that has a node and has not ended.
fn is_running(key: &Key, object: &Value) -> bool {
    key.kind == Kind::Pod
        && object["spec"]["nodeName"].is_string()
        && !matches!(text(&object["status"]["phase"]), "Succeeded" | "Failed")
}

fn is_gone(key: &Key, object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata["deletionTimestamp"].is_string()
        && list(&metadata["finalizers"]).is_empty()
        && (metadata["deletionGracePeriodSeconds"] == 0 || !is_running(key, object))
}

/// As Kubernetes does it: at most 63 characters, and a suffix that spells no word.
fn generate_name(prefix: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let random = uuid::Uuid::new_v4().into_bytes();
    let suffix = random[..5].iter().map(|byte| char::from(LETTERS[usize::from(*byte) % LETTERS.len()]));
    prefix.chars().take(58).chain(suffix).collect()
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|cause| trouble(folder, cause))?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().map_err(|cause| trouble(folder, cause))?;
    names.sort();
    Ok(names)
}

/// Tries again after making the folders above `path`, which nearly always exist.
pub(crate) fn making_folders<T>(path: &Path, act: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match (act(), path.parent()) {
        (Err(cause), Some(parent)) if cause.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(parent)?;
            act()
        }
        (result, _) => result,
    }
}

/// A full disk delays a workflow, as an API server that is down does.
pub(crate) fn trouble(path: &Path, cause: io::Error) -> Error {
    Error::Unavailable(format!("{}: {cause}", path.display()))
}

/// Runs file work off the async threads, since the lock may be held by another process.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|cause| Err(Error::InDoubt(cause.to_string())))
}
