//! Startup and readiness probes. They are tried far more often than a kubelet would, until they pass.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use tiphys_model::exec;

use super::container::Setting;
use crate::{POD_IP, list, text};

const PAUSE: Duration = Duration::from_millis(100);

/// False if the container ended first. No probe is a success.
pub fn await_success(container: &Value, probe: &Value, setting: &Setting, ended: &AtomicBool) -> bool {
    if !probe.is_object() {
        return true;
    }
    let seconds = |field| Duration::from_secs(probe[field].as_u64().unwrap_or(0));
    let (began, timeout) = (Instant::now(), seconds("timeoutSeconds").max(Duration::from_secs(1)));
    while !ended.load(Ordering::Relaxed) {
        if began.elapsed() >= seconds("initialDelaySeconds")
            && attempt(container, probe, setting, timeout).unwrap_or(false)
        {
            return true;
        }
        sleep(PAUSE);
    }
    false
}

fn attempt(container: &Value, probe: &Value, setting: &Setting, timeout: Duration) -> io::Result<bool> {
    let words = match list(&probe["exec"]["command"]) {
        // It only keeps a probe from the executor's secrets, and here every process can read the state folder.
        [wrapper, _after_handover, _dashes, words @ ..] if wrapper == exec::PROGRAM => words,
        words => words,
    };
    if let Some((program, arguments)) = words.split_first() {
        let mut command = setting.command(text(program));
        command.args(arguments.iter().map(text)).stdout(Stdio::null()).stderr(Stdio::null());
        let (mut child, began) = (command.spawn()?, Instant::now());
        while child.try_wait()?.is_none() && began.elapsed() < timeout {
            sleep(PAUSE / 10);
        }
        child.kill()?;
        return Ok(child.wait()?.success());
    }
    let action = ["httpGet", "tcpSocket", "grpc"].iter().find_map(|field| probe.get(field));
    let Some(action) = action else { return Ok(true) };
    let named = list(&container["ports"]).iter().find(|port| port["name"] == action["port"]);
    let port = named.map_or(&action["port"], |port| &port["containerPort"]);
    let Some(port) = port.as_u64().and_then(|port| u16::try_from(port).ok()) else { return Ok(false) };
    let mut socket = TcpStream::connect((POD_IP, port))?;
    // For HTTPS and gRPC an open port has to do.
    if probe.get("httpGet").is_none() || action["scheme"] == "HTTPS" {
        return Ok(true);
    }
    socket.set_read_timeout(Some(timeout))?;
    let header = |header: &Value| format!("{}: {}\r\n", text(&header["name"]), text(&header["value"]));
    let headers: String = list(&action["httpHeaders"]).iter().map(header).collect();
    let path = text(&action["path"]).trim_start_matches('/');
    socket.write_all(format!("GET /{path} HTTP/1.0\r\nHost: {POD_IP}:{port}\r\n{headers}\r\n").as_bytes())?;
    let mut status = String::new();
    BufReader::new(socket).read_line(&mut status)?;
    Ok(status.split(' ').nth(1).is_some_and(|code| code.starts_with(['2', '3'])))
}
