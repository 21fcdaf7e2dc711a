//! Git inputs. They are fetched in the executor's own image, by the `git` that it has.

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::pod::{self, list, secret, text};

/// Credentials reach git by environment, so that they are in no URL, argument or file of the clone.
const HELPER: &str =
    r#"credential.helper=!f() { printf 'username=%s\npassword=%s\n' "$GIT_USER" "$GIT_PASSWORD"; }; f"#;

pub fn clone(place: &Value, target: &Path, scratch: &Path) -> Result<()> {
    let repo = text(&place["repo"]).context("git.repo is empty")?;
    let mut env = vec![("GIT_TERMINAL_PROMPT", "0".to_owned())];
    let mut config = Vec::new();
    let (password, user) = (secret(&place["passwordSecret"])?, secret(&place["usernameSecret"])?);
    if password.is_some() || user.is_some() {
        env.push(("GIT_USER", user.unwrap_or_else(|| "git".into())));
        env.push(("GIT_PASSWORD", password.unwrap_or_default()));
        config.push(HELPER);
    }
    if place["insecureSkipTLS"] == true {
        config.push("http.sslVerify=false");
    }
    if let Some(key) = secret(&place["sshPrivateKeySecret"])? {
        let file = scratch.join("key");
        // Empty at first, so that the file is private before it holds the key.
        pod::write(&file, b"", 0o600)?;
        pod::write(&file, format!("{}\n", key.trim_end()).as_bytes(), 0o600)?;
        let check = if place["insecureIgnoreHostKey"] == true { "no" } else { "yes" };
        env.push(("GIT_SSH_KEY", file.display().to_string()));
        env.push((
            "GIT_SSH_COMMAND",
            format!(r#"ssh -i "$GIT_SSH_KEY" -o BatchMode=yes -o StrictHostKeyChecking={check}"#),
        ));
    }

    std::fs::create_dir(target)?;
    let git = |args: &[&str]| -> Result<()> {
        let mut command = Command::new("git");
        command.args(config.iter().flat_map(|setting| ["-c", setting])).args(args);
        let output = match command.current_dir(target).envs(env.clone()).stdin(Stdio::null()).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("the executor's image has no git"),
            output => output?,
        };
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "git {}: {}", args[0], said.trim().replace(repo, "the repository"));
        Ok(())
    };

    let depth = place["depth"].as_u64().filter(|depth| *depth > 0).map(|depth| format!("--depth={depth}"));
    let branch = text(&place["branch"]).map(|branch| format!("--branch={branch}"));
    let breadth = if place["singleBranch"] == true { "--single-branch" } else { "--no-single-branch" };
    let options = depth.iter().chain(&branch).map(String::as_str);
    git(&["clone", "--quiet", breadth]
        .into_iter()
        .chain(options)
        .chain(["--", repo, "."])
        .collect::<Vec<_>>())?;

    let refspecs: Vec<&str> = list(&place["fetch"]).iter().filter_map(text).collect();
    if !refspecs.is_empty() {
        let start = ["fetch", "--quiet", "--update-head-ok"].into_iter().chain(depth.as_deref());
        git(&start.chain(["--", "origin"]).chain(refspecs).collect::<Vec<_>>())?;
    }
    if let Some(revision) = text(&place["revision"]) {
        ensure!(!revision.starts_with('-'), "git.revision: {revision:?} is not a revision");
        git(&["checkout", "--quiet", revision, "--"])?;
    }
    if place["disableSubmodules"] != true && target.join(".gitmodules").exists() {
        git(&["submodule", "update", "--quiet", "--init", "--recursive"])?;
    }
    Ok(())
}
