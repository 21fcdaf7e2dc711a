//! Git inputs. They are fetched in the executor's own image, by the `git` that it has.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{getgid, getuid};
use serde_json::Value;
use tiphys_artifacts::Retries;
use tiphys_model::json::list;
use tokio::process::Command;

use crate::pod::{self, Pod, text};

/// Credentials reach git by environment, so that they are in no URL, argument or file of the clone.
const HELPER: &str =
    r#"credential.helper=!f() { printf 'username=%s\npassword=%s\n' "$GIT_USER" "$GIT_PASSWORD"; }; f"#;
/// Without these, git and ssh wait for a silent server for ever.
const STALL_LIMITS: [&str; 2] = ["http.lowSpeedLimit=1", "http.lowSpeedTime=300"];
const SSH: &str = r#"ssh -i "$GIT_SSH_KEY" -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30"#;

/// Git exits with 128 for everything, so only its words tell an outage, and curl's and ssh's that it passes on.
const OUTAGES: [&str; 21] = [
    "broken pipe",
    "connection closed",
    "connection refused",
    "connection reset",
    "could not resolve",
    "early eof",
    "empty reply from server",
    "failed to connect",
    "hung up unexpectedly",
    "kex_exchange_identification",
    "network is unreachable",
    "no route to host",
    "non-properly terminated",
    "not responding",
    "operation too slow",
    "returned error: 429",
    "returned error: 5",
    "rpc failed",
    "timed out",
    "transfer closed",
    "unexpected disconnect",
];
/// These may come with some of the above.
const REFUSALS: [&str; 6] = [
    "authentication failed",
    "host key verification failed",
    "no space left",
    "permission denied",
    "returned error: 40",
    "returned error: 41",
];

struct Git<'a> {
    repo: &'a str,
    target: &'a Path,
    config: Vec<&'static str>,
    env: Vec<(&'static str, String)>,
}

/// What a git that failed said.
#[derive(Debug, thiserror::Error)]
#[error("git {command}: {said}")]
struct Failure {
    command: String,
    said: String,
}

pub async fn clone(pod: &Pod, place: &Value, target: &Path, scratch: &Path) -> Result<()> {
    let git = Git::new(pod, place, target, scratch)?;
    let mut retries = Retries::new(&*pod.outages, "the git repository");
    loop {
        fs::create_dir(target)?;
        match git.check_out(place).await {
            Err(error)
                if error.downcast_ref().is_some_and(Failure::is_outage)
                    && retries.pause(&error.to_string()).await =>
            {
                fs::remove_dir_all(target)?;
            }
            done => return done,
        }
    }
}

impl Failure {
    fn is_outage(&self) -> bool {
        let said = self.said.to_lowercase();
        let says = |words: &&str| said.contains(words);
        OUTAGES.iter().any(says) && !REFUSALS.iter().any(says)
    }
}

impl<'a> Git<'a> {
    fn new(pod: &Pod, place: &'a Value, target: &'a Path, scratch: &Path) -> Result<Self> {
        let repo = text(&place["repo"]).context("git.repo is empty")?;
        let mut env = vec![("GIT_TERMINAL_PROMPT", "0".to_owned()), ("LC_ALL", "C".to_owned())];
        let mut config = STALL_LIMITS.to_vec();
        let (password, user) = (pod.secret(&place["passwordSecret"])?, pod.secret(&place["usernameSecret"])?);
        if password.is_some() || user.is_some() {
            let line = |value: &str| value.trim_end_matches(['\r', '\n']).to_owned();
            env.push(("GIT_USER", line(user.unwrap_or("git"))));
            env.push(("GIT_PASSWORD", line(password.unwrap_or_default())));
            config.push(HELPER);
        }
        if place["insecureSkipTLS"] == true {
            config.push("http.sslVerify=false");
        }
        if let Some(key) = pod.secret(&place["sshPrivateKeySecret"])? {
            let file = scratch.join("key");
            // Empty at first, so that the file is private before it holds the key.
            pod::write(&file, b"", 0o600)?;
            pod::write(&file, format!("{}\n", key.trim_end().replace('\r', "")).as_bytes(), 0o600)?;
            env.push(("GIT_SSH_KEY", file.display().to_string()));
            let hosts = if place["insecureIgnoreHostKey"] == true {
                "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
            } else {
                "-o StrictHostKeyChecking=yes"
            };
            env.push(("GIT_SSH_COMMAND", format!("{SSH} {hosts}")));
            if !has_passwd_entry() {
                env.extend(stand_in_passwd(scratch)?);
            }
        }
        Ok(Self { repo, target, config, env })
    }

    async fn check_out(&self, place: &Value) -> Result<()> {
        let depth =
            place["depth"].as_u64().filter(|depth| *depth > 0).map(|depth| format!("--depth={depth}"));
        let branch = text(&place["branch"]).map(|branch| format!("--branch={branch}"));
        let breadth = if place["singleBranch"] == true { "--single-branch" } else { "--no-single-branch" };
        let options = depth.iter().chain(&branch).map(String::as_str);
        self.run("clone", [breadth].into_iter().chain(options).chain(["--", self.repo, "."])).await?;

        let refspecs: Vec<&str> = list(&place["fetch"]).iter().filter_map(text).collect();
        if !refspecs.is_empty() {
            let options = ["--update-head-ok"].into_iter().chain(depth.as_deref());
            self.run("fetch", options.chain(["--", "origin"]).chain(refspecs)).await?;
        }
        if let Some(revision) = text(&place["revision"]) {
            ensure!(!revision.starts_with('-'), "git.revision: {revision:?} is not a revision");
            self.run("checkout", [revision, "--"]).await?;
        }
        if place["disableSubmodules"] != true && self.target.join(".gitmodules").exists() {
            self.run("submodule", ["update", "--init", "--recursive"]).await?;
        }
        Ok(())
    }

    async fn run(&self, command: &str, args: impl IntoIterator<Item = &str>) -> Result<()> {
        let mut git = Command::new("git");
        git.args(self.config.iter().flat_map(|setting| ["-c", setting]))
            .args([command, "--quiet"])
            .args(args);
        git.current_dir(self.target).envs(self.env.clone()).stdin(Stdio::null()).kill_on_drop(true);
        let output = match git.output().await {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("the executor's image has no git"),
            output => output?,
        };
        // The URL may hold a password.
        let said = String::from_utf8_lossy(&output.stderr).replace(self.repo, "the repository");
        let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(output.status.success(), Failure { command: command.into(), said });
        Ok(())
    }
}

/// The file is read directly, since a static program cannot use the system's own look-up.
fn has_passwd_entry() -> bool {
    let (passwd, uid) = (fs::read_to_string("/etc/passwd").unwrap_or_default(), getuid().to_string());
    passwd.lines().any(|line| line.split(':').nth(2) == Some(&uid))
}

/// ssh refuses to run as a user that has no name. nss_wrapper gives it one, with no need to write in /etc.
fn stand_in_passwd(scratch: &Path) -> Result<[(&'static str, String); 3]> {
    let [passwd, group] = ["passwd", "group"].map(|name| scratch.join(name));
    let (uid, gid) = (getuid(), getgid());
    pod::write(&passwd, format!("tiphys:x:{uid}:{gid}::/nonexistent:/bin/sh\n").as_bytes(), 0o600)?;
    pod::write(&group, format!("tiphys:x:{gid}:\n").as_bytes(), 0o600)?;
    Ok([
        ("LD_PRELOAD", "libnss_wrapper.so".into()),
        ("NSS_WRAPPER_PASSWD", passwd.display().to_string()),
        ("NSS_WRAPPER_GROUP", group.display().to_string()),
    ])
}
