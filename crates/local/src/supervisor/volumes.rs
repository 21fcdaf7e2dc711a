//! Finds or makes the folder behind each of a container's volume mounts.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use tiphys_cluster::Kind;
use tiphys_model::exec;

use super::container::blame;
use super::sandbox::Mount;
use super::{Pod, env};
use crate::files::{making_folders, valid_name};
use crate::{list, text};

/// The executor has a folder in place of its volumes.
pub fn is_users(mount: &&Value) -> bool {
    mount["name"] != exec::VOLUME && mount["name"] != exec::HANDOVER_VOLUME
}

pub fn mounts(pod: &Pod, container: &Value, env: &BTreeMap<String, String>) -> Result<Vec<Mount>, String> {
    // Containers start at the same time, and must not see a volume half filled.
    static FILLING: Mutex<()> = Mutex::new(());
    let _filling = FILLING.lock().unwrap_or_else(PoisonError::into_inner);

    let mut mounts = Vec::new();
    // Of the executor's mounts only the script's is needed, since it moves inputs to their paths itself.
    let is_script = |mount: &&Value| mount["name"] == exec::VOLUME && mount["subPath"] == exec::STAGING;
    for mount in list(&container["volumeMounts"]).iter().filter(is_script) {
        let source = pod.shared().join(exec::STAGING);
        fs::create_dir_all(&source).map_err(blame(&source))?;
        mounts.push(Mount { source, target: text(&mount["mountPath"]).into(), read_only: false });
    }
    for mount in list(&container["volumeMounts"]).iter().filter(is_users) {
        let name = &mount["name"];
        let volume = list(&pod.object["spec"]["volumes"]).iter().find(|volume| volume["name"] == *name);
        let volume = volume.ok_or_else(|| format!("the pod has no volume {name}"))?;
        let mut source = folder(pod, volume).map_err(|cause| format!("volume {name}: {cause}"))?;
        let part = mount["subPath"]
            .as_str()
            .map_or_else(|| env::expand(text(&mount["subPathExpr"]), env), Into::into);
        if !part.is_empty() {
            source = below(&source, &part)?;
        }
        if !source.exists() {
            fs::create_dir_all(&source).map_err(blame(&source))?;
        }
        let target = Path::new("/").join(text(&mount["mountPath"]));
        mounts.push(Mount { source, target, read_only: mount["readOnly"] == true });
    }
    // A mount inside another comes after it.
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(mounts)
}

fn folder(pod: &Pod, volume: &Value) -> Result<PathBuf, String> {
    let own = pod.scratch.join("volumes").join(text(&volume["name"]));
    let mut sources = volume.as_object().into_iter().flatten().filter(|(field, _)| *field != "name");
    let Some((kind, source)) = sources.find(|(_, source)| !source.is_null()) else { return Ok(own) };
    match kind.as_str() {
        "emptyDir" | "ephemeral" => {}
        "persistentVolumeClaim" => {
            let claim =
                valid_name("claim name", text(&source["claimName"])).map_err(|cause| cause.to_string())?;
            return Ok(pod.state.claim(&pod.key.namespace, claim));
        }
        "hostPath" => {
            let path = PathBuf::from(text(&source["path"]));
            let usable = path.exists() || source["type"] == "DirectoryOrCreate";
            return if usable { Ok(path) } else { Err(format!("{} does not exist", path.display())) };
        }
        _ if own.exists() => {}
        "projected" => {
            let sources = list(&source["sources"]).iter().filter_map(Value::as_object).flatten();
            for (kind, part) in sources.filter(|(kind, _)| *kind != "serviceAccountToken") {
                fill(pod, &own, kind, part, &source["defaultMode"])?;
            }
        }
        kind => fill(pod, &own, kind, source, &source["defaultMode"])?,
    }
    Ok(own)
}

fn fill(pod: &Pod, folder: &Path, kind: &str, source: &Value, default_mode: &Value) -> Result<(), String> {
    let write = |path: &str, bytes: &[u8], mode: &Value| {
        let path = below(folder, path)?;
        let mode = mode.as_u64().or(default_mode.as_u64()).map_or(0o644, |mode| (mode & 0o777) as u32);
        making_folders(&path, || fs::write(&path, bytes))
            .and_then(|()| fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(mode)))
            .map_err(blame(&path))
    };
    let items = list(&source["items"]);
    let name = text(source.get("secretName").unwrap_or(&source["name"]));
    let data = match kind {
        "configMap" => env::referenced(pod, Kind::ConfigMap, name, source)?,
        "secret" => env::referenced(pod, Kind::Secret, name, source)?,
        "downwardAPI" => {
            return items.iter().try_for_each(|item| {
                let value = env::field(&pod.object, text(&item["fieldRef"]["fieldPath"]));
                write(text(&item["path"]), value.as_bytes(), &item["mode"])
            });
        }
        _ => return Err(format!("a local pod cannot mount a volume of the type {kind}")),
    };
    if items.is_empty() {
        return data.iter().try_for_each(|(key, bytes)| write(key, bytes, &Value::Null));
    }
    items.iter().try_for_each(|item| match data.get(text(&item["key"])) {
        Some(bytes) => write(text(&item["path"]), bytes, &item["mode"]),
        None if source["optional"] == true => Ok(()),
        None => Err(format!("{name:?} has no key {}", item["key"])),
    })
}

fn below(folder: &Path, part: &str) -> Result<PathBuf, String> {
    let stays =
        Path::new(part).components().all(|step| matches!(step, Component::Normal(_) | Component::CurDir));
    if stays { Ok(folder.join(part)) } else { Err(format!("the path {part:?} leaves its volume")) }
}
