//! The command lines, credentials and proxies with which a stack's servers start.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::builder::Cluster;
use super::server::{Link, Server};
use super::{DATABASE_PASSWORD, Stack};
use crate::accounts;
use crate::ports::Port;
use crate::proxy::Proxy;

pub(super) fn coordinator(stack: &Stack, index: usize) -> Result<Server> {
    let mut server = configure(stack, "coordinator", index)?;
    let (grpc, http) = (Port::reserve()?, Port::reserve()?);
    let http_host = match stack.cluster {
        Cluster::Scripted { .. } => Ipv4Addr::LOCALHOST.into(),
        // Pods send their large results there.
        Cluster::RealNode { address, .. } => address,
    };
    let http_address = SocketAddr::new(http_host, http.number());
    // Off loopback both speak TLS, as in a cluster. A proxy's target must be on loopback.
    let grpc_host = if stack.settings.proxies { grpc.address().ip() } else { http_host };
    server.flag("--grpc", SocketAddr::new(grpc_host, grpc.number()).to_string());
    server.flag("--http", http_address.to_string());
    if stack.settings.proxies {
        let advertised = proxy(&mut server, Link::Workers, grpc.address())?;
        server.flag("--advertise", format!("http://{advertised}"));
    }
    if let Cluster::RealNode { .. } = stack.cluster {
        server.flag("--executor-image", "tiphys-executor:local");
        server.flag("--api-url", format!("https://{http_address}"));
    } else if stack.settings.pools {
        let first = stack.coordinators.first().and_then(Server::http_address);
        server.flag("--api-url", format!("http://{}", first.unwrap_or(http_address)));
    }
    server.arguments.extend(stack.settings.coordinator_flags.iter().map(Into::into));
    (server.http, server.ports) = (Some(http_address), vec![grpc, http]);
    server.restart()?;
    Ok(server)
}

pub(super) fn worker(stack: &Stack, index: usize) -> Result<Server> {
    let mut server = configure(stack, "worker", index)?;
    server.arguments.extend(stack.settings.worker_flags.iter().map(Into::into));
    server.restart()?;
    Ok(server)
}

/// What both kinds of server need.
fn configure(stack: &Stack, role: &str, index: usize) -> Result<Server> {
    let mut server = Server::new(format!("{role}-{index}"), &stack.settings.tiphys, &stack.logs)?;
    server.arguments.push(role.into());
    stack.settings.cap_mebibytes.into_iter().for_each(|cap| server.cap_memory(cap));
    server.environment.clone_from(&stack.settings.environment);
    if !stack.settings.all_namespaces {
        server.flag("--namespace", &stack.namespace);
    }
    server.flag("--metrics", server.metrics_address().to_string());

    let mut database_url = stack.database_url.replacen('@', &format!(":{DATABASE_PASSWORD}@"), 1);
    if stack.settings.proxies {
        let direct = stack.postgres.address();
        let proxied = proxy(&mut server, Link::Database, direct)?;
        database_url = database_url.replace(&direct.to_string(), &proxied.to_string());
    }
    server.flag("--database-url", database_url);

    let mut config = read_kubeconfig(&stack.kubeconfig())?;
    config["users"][0]["user"] = json!({"token": accounts::token(&stack.api, role)?});
    config["contexts"][0]["context"]["namespace"] = stack.namespace.as_str().into();
    if let (Cluster::Scripted { control_plane, .. }, true) = (&stack.cluster, stack.settings.proxies) {
        let address = proxy(&mut server, Link::Kubernetes, control_plane.address())?;
        config["clusters"][0]["cluster"]["server"] = format!("https://{address}").into();
    }
    let kubeconfig = stack.file(&format!("{}.kubeconfig", server.name()), &config.to_string())?;
    server.flag("--kubeconfig", kubeconfig);
    Ok(server)
}

pub(super) fn read_kubeconfig(file: &Path) -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(file)?)?)
}

fn proxy(server: &mut Server, link: Link, target: SocketAddr) -> Result<SocketAddr> {
    let proxy = Proxy::start(target)?;
    let address = proxy.address();
    server.proxies.push((link, proxy));
    Ok(address)
}
