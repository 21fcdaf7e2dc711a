//! Hera, the Python SDK, from the virtual environment that `make tools` creates.

use std::process::Command;

use anyhow::Result;
use tiphys_loadtest::tools;

use super::{builder, contains};

#[test]
fn hera_creates_waits_for_and_reads_a_workflow() -> Result<()> {
    let python = tools::repository().join("target/hera/bin/python");
    if !python.exists() {
        tools::skip("Hera is not installed: `make tools` does that");
        return Ok(());
    }
    let Some(stack) = builder().start() else { return Ok(()) };
    stack.wait_until_ready()?;
    let mut command = Command::new(python);
    command.env("API", stack.api_url()?).env("TOKEN", stack.token()?).env("NAMESPACE", stack.namespace());
    command.env("NO_PROXY", "*").env("no_proxy", "*");
    let ran = stack.run(command, &[&stack.file("use_hera.py", include_str!("use_hera.py"))?])?;
    assert_eq!(ran.code, Some(0), "{}\n{}", ran.stderr, stack.diagnosis());
    contains(&ran.stdout, &["Succeeded echo(0:a) echo(1:b)"]);
    assert_eq!(stack.check()?.pods_ran, 3);
    Ok(())
}
