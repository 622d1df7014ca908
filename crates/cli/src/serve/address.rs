//! Where a server listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use anyhow::{Result, anyhow};

use super::flags::Serve;
use crate::usage::Usage;

const PORT: u16 = 8484;

/// Takes the address. This comes before the model loads, so that a mistake shows at once.
pub fn bind(arguments: &Serve) -> Result<TcpListener> {
    let (Serve { host, api_key, .. }, port) = (arguments, arguments.port.unwrap_or(PORT));
    let is_sendable = |key: &String| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
    if !api_key.as_ref().is_none_or(is_sendable) {
        let message = "--api-key and SPILLWAY_API_KEY take printable ASCII without spaces, and cannot be empty.";
        return Err(Usage(message.into()).into());
    }
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let addresses: Vec<_> = addresses
        .map_err(|error| Usage(format!("--host {host} is no address of this machine: {error}.")))?
        .collect();
    let is_private = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_private && api_key.is_none() && !arguments.no_api_key {
        return Err(Usage(format!(
            "--host {host} lets other machines in. Add --api-key KEY, or --no-api-key to serve anyone."
        ))
        .into());
    }
    TcpListener::bind(&*addresses).map_err(|error| {
        anyhow!("cannot listen on {host}, port {port}: {error}. Use another --port or --host.")
    })
}

/// Where a client on this machine finds the server.
pub fn local_address(listener: &TcpListener) -> Result<SocketAddr> {
    let mut address = listener.local_addr()?;
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    Ok(address)
}
