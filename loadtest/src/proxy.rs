//! A TCP proxy on loopback whose link can be broken.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::ports::Port;
use crate::runtime::{Task, block_on};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Healthy,
    /// Every connection, old or new, is closed.
    Cut,
    /// Connections stay open and nothing passes. What was sent meanwhile arrives late.
    Stalled,
    /// A connection stalls when its client sends this text, such as a word of one SQL statement.
    Holding(&'static str),
    /// Like `Cut`, but the newest connection stays: of those who share the proxy, the last to come.
    CutButNewest,
}

/// Stops, with all its connections, when dropped.
#[derive(Debug)]
pub struct Proxy {
    condition: watch::Sender<Condition>,
    address: SocketAddr,
    _port: Port,
    _accept: Task,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> Result<Self> {
        Self::start_on(Ipv4Addr::LOCALHOST.into(), target)
    }

    /// Listens on another address: that of `scripts/real-node`, for its pods.
    pub fn start_on(host: IpAddr, target: SocketAddr) -> Result<Self> {
        ensure!(target.ip().is_loopback(), "a proxy's target must be on loopback, not {target}");
        let port = Port::reserve()?;
        let address = SocketAddr::new(host, port.number());
        let listener = block_on(TcpListener::bind(address))?;
        let (condition, receiver) = watch::channel(Condition::Healthy);
        let _accept = Task::spawn(async move {
            let mut connections = JoinSet::new();
            let accepted = Arc::new(AtomicU64::new(0));
            loop {
                if let Ok((client, _)) = listener.accept().await
                    && *receiver.borrow() != Condition::CutButNewest
                {
                    let (number, accepted) = (accepted.fetch_add(1, Ordering::Relaxed) + 1, accepted.clone());
                    let is_newest = move || accepted.load(Ordering::Relaxed) == number;
                    connections.spawn(relay(client, target, receiver.clone(), is_newest));
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { condition, address, _port: port, _accept })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn set(&self, condition: Condition) {
        self.condition.send_replace(condition);
    }
}

async fn relay(
    mut client: TcpStream,
    target: SocketAddr,
    mut condition: watch::Receiver<Condition>,
    is_newest: impl Fn() -> bool,
) {
    let mut hold = condition.clone();
    let copy = async {
        let mut server = TcpStream::connect(target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
        let up = async {
            let mut buffer = vec![0; 16 * 1024];
            while let length @ 1.. = requests.read(&mut buffer).await? {
                let sent = &buffer[..length];
                let has = |text: &str| sent.windows(text.len()).any(|part| part == text.as_bytes());
                _ = hold.wait_for(|now| !matches!(now, Condition::Holding(text) if has(text))).await;
                to_server.write_all(sent).await?;
            }
            to_server.shutdown().await
        };
        let down = async {
            tokio::io::copy(&mut replies, &mut to_client).await?;
            to_client.shutdown().await
        };
        tokio::try_join!(up, down)
    };
    tokio::pin!(copy);
    loop {
        let now = *condition.borrow_and_update();
        if now == Condition::Cut || now == Condition::CutButNewest && !is_newest() {
            return;
        }
        tokio::select! {
            // A change comes first, so that a busy connection cannot put it off.
            biased;
            changed = condition.changed() => if changed.is_err() { return },
            _ = &mut copy, if now != Condition::Stalled => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stall_delays_bytes_and_a_cut_closes_the_connection() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy::start(listener.local_addr().unwrap()).unwrap();
        let mut client = std::net::TcpStream::connect(proxy.address()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let mut byte = [0];

        proxy.set(Condition::Stalled);
        // A copy that is being polled just now may finish that turn.
        std::thread::sleep(Duration::from_millis(500));
        client.write_all(b"x").unwrap();
        server.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        assert!(server.read(&mut byte).is_err());

        proxy.set(Condition::Healthy);
        server.set_read_timeout(None).unwrap();
        server.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");

        proxy.set(Condition::Cut);
        assert_eq!(server.read(&mut byte).unwrap(), 0);
    }
}
