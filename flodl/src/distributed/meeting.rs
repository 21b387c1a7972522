//! Finding the store, and waiting there for the other ranks.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::named;
use super::place::Place;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::c10d::Store;

const POLL: Duration = Duration::from_millis(20);

/// One rank's connection to the store.
pub(super) struct Meeting {
    pub place: Place,
    pub timeout: Duration,
    pub store: Store,
    /// Of this group's keys. A launcher's store outlives groups, and restarts.
    pub prefix: String,
    /// Where the other ranks can reach this one, if that is known.
    pub own_address: Option<IpAddr>,
    site: Site,
}

impl Meeting {
    pub fn open(place: Place, timeout: Duration, site: Site) -> Result<Self> {
        static GROUPS: AtomicUsize = AtomicUsize::new(0);
        let (host, port) = (place.host.as_str(), place.port);
        let failed = |what: &str, error: io::Error| {
            site.error(ErrorKind::Distributed, format!("{what}: {error}"))
        };
        let resolved = (host, port).to_socket_addrs().map(Vec::from_iter);
        let mut addresses =
            resolved.map_err(|error| failed(&format!("MASTER_ADDR is {host:?}"), error))?;
        addresses.sort_by_key(SocketAddr::is_ipv6);
        // A machine's own name often stands for its loopback, while others know it by a real address.
        let is_literal = host == "localhost" || host.parse::<IpAddr>().is_ok();
        let is_usable = |address: &IpAddr| is_literal || !address.is_loopback();

        let listen = || {
            let own = Vec::from_iter(addresses.iter().copied().filter(|own| is_usable(&own.ip())));
            let anywhere = [SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
            let listener = TcpListener::bind(own.first().unwrap_or(&anywhere[0]));
            listener
                .map_err(|error| failed(&format!("rank 0 cannot listen at {host}:{port}"), error))
        };
        let listener = place.holds_store().then(listen).transpose()?;
        let (own, theirs) = reach(&addresses, timeout).map_err(|error| {
            failed(&format!("{} was not there within {timeout:?}", place.holder()), error)
        })?;
        let store = Store::new(theirs, listener, timeout, site)?;

        let number =
            if place.launcher_holds_store { GROUPS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let is_named = crate::environment::is_set("GLOO_SOCKET_IFNAME");
        Ok(Self {
            prefix: format!("flodl/{}/{number}", place.attempt),
            own_address: Some(own).filter(|own| is_usable(own) && !is_named),
            place,
            timeout,
            store,
            site,
        })
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        self.store.set(&format!("{}/{key}", self.prefix), value, self.site)
    }

    /// Sets the key unless it is set, and gives the value that it then has.
    pub fn claim(&self, key: &str, value: &str) -> Result<String> {
        self.store.claim(&format!("{}/{key}", self.prefix), value, self.site)
    }

    /// Empty if the key is not set.
    pub fn get(&self, key: &str) -> Result<String> {
        self.store.get(&format!("{}/{key}", self.prefix), self.site)
    }

    /// Returns once every rank is there. Gloo would wait too, and not say for whom.
    pub fn call_roll(&self) -> Result<()> {
        let (Place { rank, size, .. }, site) = (self.place.clone(), self.site);
        let token = RandomState::new().hash_one(std::process::id()).to_string();
        let first_size = self.claim("size", &size.to_string())?;
        if first_size != size.to_string() {
            self.claim(
                "refusal",
                &format!("rank {rank} has a WORLD_SIZE of {size}, and another has {first_size}"),
            )?;
        } else if self.claim(&format!("here/{rank}"), &token)? != token {
            self.claim("refusal", &format!("two processes are rank {rank}"))?;
        }
        let (start, mut missing) = (Instant::now(), Vec::from_iter(0..size));
        let mut poll = || -> Result<String> {
            loop {
                let mut still = Vec::new();
                for &other in &missing {
                    still.extend(self.get(&format!("here/{other}"))?.is_empty().then_some(other));
                }
                missing = still;
                if !missing.is_empty() && start.elapsed() > self.timeout {
                    return self.claim(
                        "refusal",
                        &format!("{} did not join within {:?}", named(&missing), self.timeout),
                    );
                }
                let refusal = self.get("refusal")?;
                if missing.is_empty() || !refusal.is_empty() {
                    return Ok(refusal);
                }
                thread::sleep(POLL);
            }
        };
        let refusal = poll().unwrap_or_else(|_| {
            format!("{} went away while the ranks were joining", self.place.holder())
        });
        if !refusal.is_empty() && self.place.holds_store() {
            // So that the others can read it.
            thread::sleep(25 * POLL);
        }
        ensure!(refusal.is_empty(), site, Distributed, "{refusal}");
        Ok(())
    }
}

/// The two ends of a connection, once something listens.
fn reach(addresses: &[SocketAddr], timeout: Duration) -> io::Result<(IpAddr, SocketAddr)> {
    let (start, mut failure) = (Instant::now(), io::ErrorKind::TimedOut.into());
    for address in addresses.iter().cycle() {
        let Some(left) = timeout.checked_sub(start.elapsed()) else { break };
        match TcpStream::connect_timeout(address, left.clamp(POLL, Duration::from_secs(2))) {
            Ok(probe) => return Ok((probe.local_addr()?.ip(), *address)),
            Err(error) => failure = error,
        }
        thread::sleep(POLL);
    }
    Err(failure)
}
