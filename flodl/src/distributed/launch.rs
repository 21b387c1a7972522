//! Starting the ranks on one machine.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::place::{LAUNCHER_HOLDS_STORE, Place};
use crate::checkpoint::StopSignal;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::c10d::Store;
use crate::raw::observe::{self, Event};
use crate::raw::{end_with_parent, stop_signals};

const POLL: Duration = Duration::from_millis(20);
/// After one rank has failed, the others have this long to say what they saw.
const GRACE: Duration = Duration::from_secs(3);
/// More on one machine is surely a mistake.
const MOST_RANKS: usize = 1024;

/// Runs `command` as each of `ranks` processes, and waits for them. If a rank fails, the others are stopped and the
/// error names the failed rank. The ranks also end if this process does. Ctrl-C and SIGTERM are forwarded to them as
/// SIGTERM while the wait goes on, so that ranks with a [`StopSignal`] can save.
///
/// All connections are on the loopback interface. The machine's cores are divided among the ranks, unless
/// `OMP_NUM_THREADS` is set. With `FLODL_SHARE_GPUS=1`, ranks that share a GPU use NCCL over sockets, which is slow and
/// serves for tests.
#[track_caller]
pub fn launch(ranks: usize, mut command: Command) -> Result<()> {
    let site = Site::here("launch");
    observe::report(site, Event::HostWork("starts other processes"))?;
    ensure!(
        (1..=MOST_RANKS).contains(&ranks),
        site,
        InvalidArgument,
        "{ranks} ranks are not 1 to {MOST_RANKS}"
    );
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    let _store = Store::new(address, Some(listener), Duration::from_secs(60), site)?;

    let threads = (thread::available_parallelism().map_or(1, usize::from) / ranks).max(1);
    if variable(&command, "OMP_NUM_THREADS").is_none() {
        command.env("OMP_NUM_THREADS", threads.to_string());
    }
    command
        .env("MASTER_ADDR", address.ip().to_string())
        .env("MASTER_PORT", address.port().to_string())
        .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())))
        .envs(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"].map(|name| (name, "lo")))
        .env("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        .env(LAUNCHER_HOLDS_STORE, "True");
    end_with_parent(&mut command);

    let shares_gpus = variable(&command, "FLODL_SHARE_GPUS").is_some_and(|value| value == "1");
    let (stop, mut running) = (StopSignal::catch(), Vec::new());
    for rank in 0..ranks {
        if shares_gpus {
            let host = format!("rank{rank}");
            command.envs([
                ("NCCL_HOSTID", &*host),
                ("NCCL_NET", "Socket"),
                ("NCCL_IB_DISABLE", "1"),
            ]);
        }
        let child =
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string()))).spawn();
        let failed = |error| {
            site.error(ErrorKind::Io, format!("cannot start {:?}: {error}", command.get_program()))
        };
        running.push(Rank { rank, child: child.map_err(failed)? });
    }
    let (mut failure, mut has_passed_on) = (None, false);
    while !running.is_empty()
        && failure.as_ref().is_none_or(|(_, when): &(_, Instant)| when.elapsed() < GRACE)
    {
        thread::sleep(POLL);
        if !has_passed_on && stop.is_requested() {
            running.iter_mut().for_each(|rank| stop_signals::pass_on(&mut rank.child));
            has_passed_on = true;
        }
        for mut rank in std::mem::take(&mut running) {
            match rank.child.try_wait()? {
                None => running.push(rank),
                Some(status) if status.success() => {}
                Some(status) => {
                    failure.get_or_insert((
                        format!("rank {} failed first ({status})", rank.rank),
                        Instant::now(),
                    ));
                }
            }
        }
    }
    failure.map_or(Ok(()), |(message, _)| Err(site.error(ErrorKind::Distributed, message)))
}

/// The value of an environment variable as `command` will see it.
fn variable(command: &Command, name: &str) -> Option<OsString> {
    let own = command.get_envs().find(|(key, _)| *key == name);
    own.map_or_else(|| env::var_os(name), |(_, value)| value.map(OsString::from))
}

/// What a process is, once [`relaunch`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a launcher must end, or it would train again on its own"]
pub enum Role {
    /// It started the ranks, which are now done.
    Launcher,
    /// It is to do the work.
    Rank,
}

/// [`launch`]es this program again, with the same arguments, and waits for the ranks.
///
/// If this process is a rank already, or one rank is asked for, it returns at once.
#[track_caller]
pub fn relaunch(ranks: usize) -> Result<Role> {
    if ranks == 1 || Place::of_process(Site::here("relaunch"))?.is_some() {
        return Ok(Role::Rank);
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1));
    launch(ranks, command).map(|()| Role::Launcher)
}

/// Dropping it stops the process.
struct Rank {
    rank: usize,
    child: Child,
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
