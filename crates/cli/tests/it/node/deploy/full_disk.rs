//! PostgreSQL on a disk that is really full. It runs here because the node's mounts are its own.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tiphys_loadtest::ports::Port;
use tiphys_loadtest::tools;

use super::Door;
use crate::rig::{builder, leader, why, workflow};

const DISK: &str = "/run/small-disk";

/// When the pod ends, its worker has hundreds of rows to write, and the coordinators have none.
const GROWS: &str = "
  templates:
  - name: main
    steps:
    - [{name: wait, template: wait}]
    - [{name: skipped, template: work, withSequence: {count: '400'}, when: 'false'}]
  - name: wait
    container: {image: 'busybox:local', command: [sh, -c, 'until nc DOOR -e true; do sleep 1; done']}";

#[test]
fn a_full_database_is_named_by_every_server_and_only_delays_the_run() -> Result<()> {
    let Some(mut stack) = builder().own_database().coordinators(0).workers(0).start_on_real_node() else {
        return Ok(());
    };
    let owner = fs::metadata(stack.sql("SHOW data_directory")?)?.uid();
    fs::create_dir(DISK)?;
    let options = format!("size=32m,mode=700,uid={owner}");
    tools::output(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs", DISK]))?;
    let (postgres, name) = (stack.postgres(), stack.sql("SELECT current_database()")?);
    postgres.sql(&postgres.url(), &format!("CREATE TABLESPACE small LOCATION '{DISK}'"))?;
    postgres.sql(&postgres.url(), &format!("ALTER DATABASE {name} SET TABLESPACE small"))?;
    stack.add_coordinator()?;
    stack.add_coordinator()?;
    stack.add_worker()?;

    let door = Door(tools::real_node().context("no node")?, Port::reserve()?);
    stack.submit(&workflow("wf", &GROWS.replace("DOOR", &door.for_netcat())))?;
    why(&stack, "wf", "Running")?;
    let filler = format!("{DISK}/filler");
    let filled = io::copy(&mut io::repeat(1), &mut File::create(&filler)?);
    assert_eq!(filled.map_err(|error| error.kind()), Err(io::ErrorKind::StorageFull));
    let _open = door.open()?;

    assert!(why(&stack, "wf", "Database")?.contains("The database is full"));
    for server in stack.servers() {
        stack.wait_for(&format!("{} says that it is full", server.name()), || {
            let metrics = server.metrics()?;
            ensure!(metrics.sum("tiphys_database_refusing_writes", &[("reason", "full")]) == Some(1.0));
            ensure!(metrics.sum("tiphys_database_reachable", &[]) == Some(0.0));
            Ok(fs::read_to_string(server.log())?.contains("the database is full").then_some(()))
        })?;
    }
    for coordinator in stack.coordinators() {
        let address = coordinator.http_address().context("no API")?.to_string();
        assert!(stack.tiphys(&["why", "wf", "-s", &address])?.contains("The database is full"));
    }

    fs::remove_file(filler)?;
    stack.wait_for_phase("wf", "Succeeded")?;
    leader(&stack)?;
    assert_eq!(stack.check()?.pods_ran, 1);
    Ok(())
}
