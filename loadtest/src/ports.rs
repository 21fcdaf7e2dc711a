//! Loopback ports that stay free while their server is down.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the kernel's ephemeral range, so that no outgoing connection takes a port during a restart.
const RANGE: Range<u16> = 20_000..32_000;

/// A TCP port on 127.0.0.1, reserved until dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number: a lock that every test process sees and that dies with ours.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        (0..1000)
            .map(|_| rand::random_range(RANGE))
            .find_map(|number| {
                let _lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _lock })
            })
            .context("found no free port on 127.0.0.1")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
