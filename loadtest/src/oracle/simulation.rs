//! Runs cases in `tiphys-sim play`: Tiphys' compiler, engine, pod builder and status, with no servers.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::case::{Case, Run, repository};
use super::outcomes;
use crate::kubelet::{self, Lasts};
use crate::objects::Pod;

/// The first namespace of a control plane, which is where a cluster runs its cases.
const NAMESPACE: &str = "test-0";

pub struct Simulation {
    program: PathBuf,
    shard_size: usize,
    process: Option<Process>,
}

struct Process {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Simulation {
    /// At shard size 1, each engine is also loaded again after every commit.
    pub fn new(program: &Path, shard_size: usize) -> Self {
        Self { program: program.to_owned(), shard_size, process: None }
    }

    /// A panic of the simulation is the run's phase, so that it is reported and shrunk like any difference.
    pub fn run(&mut self, case: &Case) -> Result<Run> {
        let mut process = self.process.take().map_or_else(|| Process::start(&self.program), Ok)?;
        let mut run = Run { workflow: case.workflow.clone(), pods: Vec::new() };
        let metadata = &mut run.workflow["metadata"];
        metadata["namespace"] = NAMESPACE.into();
        metadata["uid"] = "00000000-0000-4000-8000-000000000000".into();
        metadata["creationTimestamp"] = "2027-01-15T08:00:00Z".into();
        let mut line = json!({
            "workflow": run.workflow,
            "definitions": case.definitions,
            "artifactRepository": repository(),
            "shardSize": self.shard_size,
            "reload": self.shard_size == 1,
        });
        while let Some(mut reply) = process.exchange(&line)? {
            if let Some(status) = reply.get_mut("status") {
                run.workflow["status"] = status.take();
                self.process = Some(process);
                return Ok(run);
            }
            line = outcome(&Pod::deserialize(&reply["pod"])?, case)?;
            run.pods.push(reply["pod"].take());
        }
        run.workflow["status"] = json!({"phase": "Panicked"});
        Ok(run)
    }
}

fn outcome(pod: &Pod, case: &Case) -> Result<Value> {
    let script =
        outcomes::with_executor(pod, outcomes::script(pod, case.victim.as_deref())).annotated(pod)?;
    let seconds = match script.running {
        Lasts::For(duration) => Some(duration.as_secs_f64()),
        Lasts::UntilTold => None,
    };
    Ok(json!({
        "seconds": seconds, "node": kubelet::NODE, "ip": kubelet::POD_IP,
        "exitCode": script.exit_code, "message": script.message,
    }))
}

impl Process {
    fn start(program: &Path) -> Result<Self> {
        let child = Command::new(program).arg("play").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("running {}", program.display()))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        Ok(Self { child, input, output: BufReader::new(output) })
    }

    /// `None` if it has panicked.
    fn exchange(&mut self, line: &Value) -> Result<Option<Value>> {
        const PANICKED: i32 = 101;
        self.input.write_all(format!("{line}\n").as_bytes()).context("writing to the simulation")?;
        let mut reply = String::new();
        if self.output.read_line(&mut reply)? > 0 {
            return Ok(Some(serde_json::from_str(&reply)?));
        }
        let status = self.child.wait()?;
        ensure!(status.code() == Some(PANICKED), "the simulation has ended ({status})");
        Ok(None)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
