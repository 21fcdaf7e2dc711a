//! Git inputs.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::http::{StatusCode, Uri};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tiphys_loadtest::tools;
use tiphys_model::exec;

use crate::artifacts::reader;
use crate::harness::{Pod, Server, eventually};

/// Has the repository `r`, in which the file `f` holds 1 at the tag `v1`, and then 2.
fn origin() -> Pod {
    let origin = Pod::new(json!({}));
    let commit = "git add f && git -c user.name=test -c user.email=test@example.invalid commit -qm change";
    let history = format!("echo 1 > f && {commit} && git tag v1 && echo 2 > f && {commit}");
    origin.shell(&format!("git init -q r && cd r && {history} && git update-server-info")).succeeded();
    origin
}

#[test]
fn a_git_input_is_checked_out_at_its_revision() {
    let Some(_) = tools::require("git") else { return };
    let origin = origin();
    let at = |revision| reader(&json!({"git": {"repo": origin.path("r"), "revision": revision}}));
    assert_eq!([at("v1"), at("")].map(|pod| pod.shell("cat in/f").stdout), ["1\n", "2\n"]);
    at("v9").init().assert_says(64, "git checkout");
}

#[test]
fn a_server_that_is_down_is_waited_for_and_one_that_refuses_is_not() {
    let Some(_) = tools::require("git") else { return };
    let (origin, calls) = (origin(), Arc::new(AtomicUsize::new(0)));
    let files = origin.path("r/.git");
    let server =
        Server::new(Router::new().fallback(async move |uri: Uri| match uri.path().strip_prefix("/r/") {
            None => Err(StatusCode::FORBIDDEN),
            Some(_) if calls.fetch_add(1, Ordering::Relaxed) < 2 => Err(StatusCode::SERVICE_UNAVAILABLE),
            Some(path) => std::fs::read(files.join(path)).map_err(|_| StatusCode::NOT_FOUND),
        }));
    let at = |path: &str| reader(&json!({"git": {"repo": format!("{}/{path}", server.url)}}));
    assert_eq!(at("r").shell("cat in/f").stdout, "2\n");
    at("private").init().assert_says(64, "403");
}

/// ssh gives up before it connects if its user has no name. Only root can become such a user.
#[test]
fn ssh_runs_as_a_user_with_no_passwd_entry_and_comes_back_to_a_server_that_hangs_up() {
    const NAMELESS: u32 = 54321;
    let (Some(_), Some(_)) = (tools::require("git"), tools::require("ssh")) else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let repo = format!("ssh://git@{}/r", listener.local_addr().unwrap());
    let git = json!({"repo": repo, "insecureIgnoreHostKey": true, "sshPrivateKeySecret": {"name": "s", "key": "k"}});
    let pod = reader(&json!({"git": git})).with(&exec::secret_variable("s", "k"), "never read");
    // That user may have no way into the checkout.
    tools::output(Command::new("cp").arg(env!("CARGO_BIN_EXE_tiphys-executor")).arg(pod.path("executor")))
        .unwrap();
    let mut command = Command::new(pod.path("executor"));
    if nix::unistd::geteuid().is_root() {
        chown(pod.path(""), Some(NAMELESS), None).unwrap();
        command.uid(NAMELESS).gid(NAMELESS);
    }
    let mut running = pod.start_as(command, "init", &["init"]);

    listener.set_nonblocking(true).unwrap();
    let mut greetings = 0;
    eventually(|| {
        if let Ok((stream, _)) = listener.accept() {
            let greeting = BufReader::new(stream).lines().next().unwrap().unwrap();
            greetings += usize::from(greeting.starts_with("SSH-2.0-"));
        }
        greetings == 2 || running.child.try_wait().unwrap().is_some()
    });
    assert!(greetings == 2, "{:?}", running.wait());
    kill(Pid::from_raw(running.child.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert_eq!(running.wait().code, 143);
}
