//! Finding the store, and waiting there for the other ranks.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::named;
use super::place::Place;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::c10d::Store;

const POLL: Duration = Duration::from_millis(20);

/// One rank's connection to the store.
pub(super) struct Rendezvous {
    pub place: Place,
    pub timeout: Duration,
    pub store: Arc<Store>,
    /// The prefix of this group's keys, since a launcher's store outlives both groups and restarts.
    pub prefix: String,
    /// Where the other ranks can reach this one, if that is known.
    pub own_address: Option<IpAddr>,
    site: Site,
}

impl Rendezvous {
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

        let listen_at = place.listen_at.filter(|_| place.holds_store());
        let listen = || {
            let own = listen_at.or_else(|| addresses.iter().map(SocketAddr::ip).find(is_usable));
            let own = SocketAddr::new(own.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port);
            let advice = "if MASTER_ADDR is not its own address, set FLODL_LISTEN_ADDR";
            TcpListener::bind(own).map_err(|error| {
                failed(&format!("rank 0 cannot listen at {own} ({advice})"), error)
            })
        };
        let listener = place.holds_store().then(listen).transpose()?;
        // Behind NAT, rank 0 may be unable to reach itself at the address that the other ranks use.
        let addresses = listen_at.map_or(addresses, |own| vec![SocketAddr::new(own, port)]);
        let (own, theirs) = reach(&addresses, timeout).map_err(|error| {
            failed(&format!("{} was not there within {timeout:?}", place.holder()), error)
        })?;
        let store = Arc::new(Store::new(theirs, listener, timeout, site)?);

        let number =
            if place.launcher_holds_store { GROUPS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let is_named = crate::environment::is_set("GLOO_SOCKET_IFNAME");
        let is_known = listen_at.map_or(is_usable(&own), |own| !own.is_unspecified());
        Ok(Self {
            prefix: format!("flodl/{number}"),
            own_address: (is_known && !is_named).then_some(own),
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

    /// Moves to a key prefix that no earlier attempt has used; false if rank 0 does not answer in time. torchrun's
    /// store outlives restarts, and its agents disagree on the restart count. So rank 0's random token names the
    /// attempt, and each other rank asks for it under a fresh token of its own.
    fn find_attempt(&mut self, token: &str) -> Result<bool> {
        let (start, mut attempt) = (Instant::now(), token.to_owned());
        if self.place.rank > 0 {
            self.set(&format!("asks/{}", self.place.rank), token)?;
            loop {
                attempt = self.get(&format!("answer/{token}"))?;
                if !attempt.is_empty() {
                    break;
                } else if start.elapsed() > self.timeout {
                    return Ok(false);
                }
                thread::sleep(POLL);
            }
        }
        self.prefix = format!("{}/{attempt}", self.prefix);
        Ok(true)
    }

    /// Rank 0's reply to one rank's `find_attempt`. Replying to a request from an earlier attempt does no harm.
    fn answer(&self, rank: usize) -> Result<()> {
        let (lobby, attempt) = self.prefix.rsplit_once('/').unwrap_or_default();
        let token = self.store.get(&format!("{lobby}/asks/{rank}"), self.site)?;
        self.store.set(&format!("{lobby}/answer/{token}"), attempt, self.site)
    }

    /// Returns once every rank is there. Gloo would wait too, and not say for whom.
    pub fn wait_for_ranks(&mut self) -> Result<()> {
        let (Place { rank, size, .. }, site) = (self.place.clone(), self.site);
        let token = RandomState::new().hash_one(std::process::id()).to_string();
        let has_attempts = self.place.launcher_holds_store;
        let is_found = !has_attempts || self.find_attempt(&token)?;
        ensure!(
            is_found,
            site,
            Distributed,
            "rank 0 did not join within {:?}, or has no rank {rank}",
            self.timeout
        );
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
                    if has_attempts && rank == 0 {
                        self.answer(other)?;
                    }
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
            // Keeps the store alive so that the other ranks can read the refusal.
            thread::sleep(25 * POLL);
        }
        ensure!(refusal.is_empty(), site, Distributed, "{refusal}");
        Ok(())
    }
}

/// Retries until one of `addresses` accepts a connection, and returns the local IP and that address.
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
