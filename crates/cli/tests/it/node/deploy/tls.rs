//! Listeners that are not on loopback. The node's network is its own, so they are exposed to nobody.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use anyhow::{Context, Result};
use tiphys_loadtest::ports::Port;
use tiphys_loadtest::stack::{Mode, Stack};
use tiphys_loadtest::tools;

use super::Door;
use crate::rig::{builder, node, workflow};

/// Its output is too large for a termination message, so it must reach the API.
const LARGE_OUTPUT: &str = "
  templates:
  - name: main
    script:
      image: busybox:local
      command: [sh]
      source: until nc DOOR -e true; do sleep 1; done; seq 5000 > /tmp/large
    outputs: {parameters: [{name: large, valueFrom: {path: /tmp/large}}]}";

fn wait_for_large_output(stack: &Stack) -> Result<()> {
    let finished = stack.wait_for_phase("wf", "Succeeded")?;
    let value = node(&finished, "wf")?.outputs["parameters"][0]["value"].as_str().context("no output")?;
    assert_eq!(value.lines().count(), 5000);
    assert_eq!(stack.check()?.pods_ran, 1);
    Ok(())
}

#[test]
fn workers_pods_and_clients_verify_every_replica_by_one_authority_that_outlives_restarts() -> Result<()> {
    let Some(stack) = builder().coordinators(2).start_on_real_node() else { return Ok(()) };
    let door = Door(tools::real_node().context("no node")?, Port::reserve()?);
    stack.submit(&workflow("wf", &LARGE_OUTPUT.replace("DOOR", &door.for_netcat())))?;
    stack.wait_until("the pod has started", || stack.checker().progress().pods_started == 1)?;
    assert!(stack.sql("SELECT url FROM leader")?.starts_with("https://"));
    stack.coordinators().iter().try_for_each(|coordinator| coordinator.restart())?;
    let _open = door.open()?;
    wait_for_large_output(&stack)?;

    for coordinator in stack.coordinators() {
        let address = coordinator.http_address().context("no API")?;
        assert!(stack.tiphys(&["list", "-s", &address.to_string()])?.contains("Succeeded"));
        let plain = stack.run(stack.tiphys_command()?, &["list", "-s", &format!("http://{address}")])?;
        assert!(plain.code == Some(1) && plain.stderr.contains("speaks TLS"), "{plain:?}");
    }
    let mut unverified = stack.tiphys_command()?;
    unverified.env_remove("TIPHYS_CERTIFICATE_AUTHORITY").env_remove("SSL_CERT_FILE");
    let refused = stack.run(unverified, &["list"])?;
    assert!(refused.code == Some(1) && refused.stderr.contains("--certificate-authority"), "{refused:?}");
    assert!(stack.argo(Mode::Http1, &["list"])?.contains("Succeeded"));

    let python = tools::repository().join("target/hera/bin/python");
    if !python.exists() {
        tools::skip("Hera is not installed: `make tools` does that");
        return Ok(());
    }
    // Python's checks since 3.13, and then Hera as docs/clients.md has it.
    let script = "import ssl, sys, urllib.request
from hera.workflows import WorkflowsService
api, token, namespace, authority = sys.argv[1:]
strict = ssl.create_default_context(cafile=authority)
strict.verify_flags |= ssl.VERIFY_X509_STRICT
urllib.request.urlopen(api, context=strict)
print(WorkflowsService(host=api, token=token, namespace=namespace).get_workflow('wf').status.phase)";
    let (mut hera, authority) = (Command::new(python), stack.authority()?);
    hera.env("no_proxy", "*").env("REQUESTS_CA_BUNDLE", &authority);
    let (api, token) = (stack.api_url()?, stack.token()?);
    let ran =
        stack.run(hera, &["-c", script, &api, &token, stack.namespace(), &authority.to_string_lossy()])?;
    assert_eq!(ran.stdout.trim(), "Succeeded", "{}", ran.stderr);
    Ok(())
}

#[test]
fn a_pod_that_was_given_a_plain_address_hands_in_its_result_after_tls_is_turned_on() -> Result<()> {
    let Some(mut stack) = builder().start_on_real_node() else { return Ok(()) };
    let address = stack.coordinator(0).http_address().context("no API")?;
    let restart_with = |stack: &mut Stack, plain: &str, scheme: &str| {
        let coordinator = stack.coordinator_mut(0);
        coordinator.set_flag("--plain-text", plain);
        coordinator.set_flag("--api-url", &format!("{scheme}://{address}"));
        coordinator.restart()
    };
    restart_with(&mut stack, "http", "http")?;
    let door = Door(address.ip(), Port::reserve()?);
    stack.submit(&workflow("wf", &LARGE_OUTPUT.replace("DOOR", &door.for_netcat())))?;
    stack.wait_until("the pod has started", || stack.checker().progress().pods_started == 1)?;
    assert!(stack.tiphys(&["list", "--secure=false"])?.contains("wf"));

    restart_with(&mut stack, "", "https")?;
    stack.wait_for("the API speaks TLS", || stack.tiphys(&["list"]).map(Some))?;
    let _open = door.open()?;
    wait_for_large_output(&stack)
}

#[test]
fn the_kubeconfigs_token_goes_neither_to_plain_http_off_loopback_nor_to_a_proxy() -> Result<()> {
    let Some(stack) = builder().workers(0).start_on_real_node() else { return Ok(()) };
    let bystander = TcpListener::bind((tools::real_node().context("no node")?, 0))?;
    bystander.set_nonblocking(true)?;
    let (exposed, closed) = (format!("http://{}", bystander.local_addr()?), Port::reserve()?);
    let loopback = format!("http://{}:{}", Ipv4Addr::LOCALHOST, closed.number());
    for (server, words) in [(&exposed, "the kubeconfig's token is not sent"), (&loopback, "cannot reach")] {
        let mut command = stack.tiphys_command()?;
        command.env_remove("ARGO_TOKEN").env("HTTP_PROXY", &exposed);
        let ran = stack.run(command, &["list", "-s", server])?;
        assert!(ran.code != Some(0) && ran.stderr.contains(words), "{ran:?}");
        assert_eq!(bystander.accept().err().map(|error| error.kind()), Some(ErrorKind::WouldBlock));
    }
    Ok(())
}
