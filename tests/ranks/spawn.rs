//! Running the calling test as the ranks of a group.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use flodl::distributed::{Group, GroupBuilder, launch};
use flodl::testing::test_device;
use flodl::{Device, Result, Tensor};

use crate::child;

const FOLDER: &str = "FLODL_TEST_FOLDER";
/// With these and a host's name for each, ranks that share a GPU can use NCCL.
const NCCL_ON_LOOPBACK: [(&str, &str); 4] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NET", "Socket"),
    ("NCCL_IB_DISABLE", "1"),
    ("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0"),
];

/// In a rank, the one that its parent gave it.
pub fn folder() -> PathBuf {
    env::var_os(FOLDER).unwrap().into()
}

/// The calling test, which adds what it prints to `log` in the folder.
pub fn command(folder: &Path) -> Result<Command> {
    let (mut command, log) =
        (child::again(), File::options().create(true).append(true).open(folder.join("log"))?);
    command.env(FOLDER, folder).stdout(log.try_clone()?).stderr(log);
    Ok(command)
}

pub fn log(folder: &Path) -> String {
    fs::read_to_string(folder.join("log")).unwrap_or_default()
}

/// Runs `test` on a group of each size in turn, on the test device. They share a folder.
pub fn on_ranks(sizes: &[usize], test: impl FnOnce(&Group) -> Result<()>) -> Result<()> {
    on_ranks_with(sizes, &[], test)
}

/// Likewise, with these variables in their environment.
pub fn on_ranks_with(
    sizes: &[usize],
    variables: &[(&str, &str)],
    test: impl FnOnce(&Group) -> Result<()>,
) -> Result<()> {
    if child::is_child() {
        return test(
            &Group::builder().device(test_device()).timeout(Duration::from_secs(120)).join()?,
        );
    }
    let folder = tempfile::tempdir()?;
    for &size in sizes {
        let mut ranks = command(folder.path())?;
        ranks.envs(variables.iter().copied());
        launch(size, ranks).unwrap_or_else(|error| panic!("{error}\n{}", log(folder.path())));
    }
    assert_eq!(log(folder.path()).matches(" 1 passed").count(), sizes.iter().sum::<usize>());
    Ok(())
}

/// Runs `test` with each of these ranks and world sizes, and no launcher, so that rank 0 holds the store.
/// All but the `victim` must pass. The time-out is short, and counts from when all have started.
pub fn unlaunched(
    places: &[(usize, usize)],
    victim: Option<usize>,
    test: impl FnOnce(GroupBuilder) -> Result<()>,
) -> Result<()> {
    if child::is_child() {
        Tensor::zeros(&[], Default::default())?;
        fs::write(folder().join(std::process::id().to_string()), "")?;
        while fs::read_dir(folder())?.count() <= places.len() {
            thread::sleep(Duration::from_millis(10));
        }
        return test(Group::builder().device(Device::Cpu).timeout(Duration::from_secs(4)));
    }
    let (folder, port) =
        (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let start = |&(rank, size): &(usize, usize)| {
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", size),
            ("MASTER_PORT", port.into()),
            ("OMP_NUM_THREADS", 1),
        ];
        let mut command = command(folder.path())?;
        Ok(command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("MASTER_ADDR", "127.0.0.1")
            .envs(NCCL_ON_LOOPBACK)
            .env("NCCL_HOSTID", format!("rank{rank}"))
            .spawn()?)
    };
    let mut ranks: Vec<Child> = places.iter().map(start).collect::<Result<_>>()?;
    let victim = victim.map(|at| ranks.remove(at));
    let passed = ranks
        .iter_mut()
        .map(Child::wait)
        .filter(|status| status.as_ref().is_ok_and(|status| status.success()))
        .count();
    if let Some(mut victim) = victim {
        victim.kill()?;
        victim.wait()?;
    }
    let log = log(folder.path());
    assert!(passed == ranks.len() && log.matches(" 1 passed").count() >= passed, "{log}");
    Ok(())
}

pub fn signal_self(signal: i32) {
    // SAFETY: it takes any number.
    unsafe { libc::raise(signal) };
}
