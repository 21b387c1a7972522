//! Events and tensors that another process opens.

use std::io::{BufRead, BufReader, Write, stdin, stdout};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use flodl::ErrorKind;
use flodl::interop::{IpcEvent, IpcHandle, IpcTensor, RemoteEvent, RemoteTensor};
use flodl::prelude::*;
use flodl::testing::{cuda_test, stall, test_device};

use crate::stalling::{LEN, MS, assert_all, current, filled};
use crate::{assert_fails, child};

/// Long enough for another process to open a handle.
const STALL: Duration = Duration::from_secs(4);

/// A process to exchange lines with. Dropping it kills it.
struct Peer(Child, BufReader<ChildStdout>);

impl Peer {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().unwrap());
        Ok(Self(child, output))
    }

    fn say(&mut self, line: impl std::fmt::Display) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_mut().unwrap(), "{line}")?)
    }

    fn hear(&mut self) -> String {
        (&mut self.1).lines().next().expect("the other process has ended").unwrap()
    }

    /// The test harness prints lines of its own.
    fn ask(&mut self, request: &str) -> Result<IpcHandle> {
        self.say(request)?;
        std::iter::repeat_with(|| self.hear())
            .find_map(|line| line.find('{').map(|start| line[start..].parse()))
            .unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// In a child: shares what each line asks for, behind a stall of that many seconds, and drops what it had shared.
fn own() -> Result<()> {
    let mut _kept = (None, None);
    IpcTensor::new(&filled(0)?)?;
    for line in stdin().lines() {
        let line = line?;
        let (kind, seconds) = line.split_once(' ').unwrap();
        _kept = (None, None);
        let x = filled(7)?;
        stall(&current()?, Duration::from_secs(seconds.parse().unwrap()))?;
        if kind == "tensor" {
            writeln!(
                stdout(),
                "{}",
                _kept.0.insert(IpcTensor::new(&x.view(&[2, LEN / 2])?)?).handle()
            )?;
        } else {
            let event = _kept.1.insert(IpcEvent::new(test_device())?);
            event.event().record()?;
            writeln!(stdout(), "{}", event.handle())?;
        }
    }
    Ok(())
}

#[cuda_test]
fn another_process_waits_for_the_values_and_is_told_when_they_are_dropped() -> Result<()> {
    if child::is_child() {
        return own();
    }
    let mut owner = Peer::start(&mut child::again())?;
    filled(0)?.copy()?;
    let handle = owner.ask(&format!("tensor {}", STALL.as_secs()))?;
    let remote = RemoteTensor::open(&handle)?;
    assert!(!remote.written().query()? && remote.shape() == [2, LEN / 2]);
    assert_fails(remote.written().synchronize_timeout(10 * MS), ErrorKind::NotReady, &[]);
    assert_all(&remote.copy()?.to_vec()?, 7);
    // SAFETY: it is only read, while its owner keeps it.
    assert_all(&unsafe { remote.view() }?.to_vec()?, 7);
    let too_large = handle.to_string().replace("[2,", "[2000,").parse()?;
    assert_fails(RemoteTensor::open(&too_large), ErrorKind::Format, &["cannot hold"]);

    let event = owner.ask("event 1")?;
    assert_fails(remote.copy(), ErrorKind::OwnerGone, &["dropped"]);
    assert_fails(RemoteTensor::open(&handle), ErrorKind::OwnerGone, &[]);
    assert_fails(RemoteTensor::open(&event), ErrorKind::InvalidArgument, &["an event's"]);
    RemoteEvent::open(&event)?.synchronize_timeout(30 * STALL)?;
    assert_fails(
        RemoteEvent::open(IpcEvent::new(test_device())?.handle()),
        ErrorKind::InvalidArgument,
        &["only another process"],
    );
    Ok(())
}

#[cuda_test]
fn an_owner_that_is_killed_ends_the_wait_with_an_error() -> Result<()> {
    if child::is_child() {
        return own();
    }
    let mut owner = Peer::start(&mut child::again())?;
    let (remote, start) = (RemoteTensor::open(&owner.ask("tensor 120")?)?, Instant::now());
    let killer = std::thread::spawn(move || {
        std::thread::sleep(200 * MS);
        drop(owner);
    });
    assert_fails(remote.copy(), ErrorKind::OwnerGone, &["has ended"]);
    killer.join().unwrap();
    drop(remote);
    assert_all(&filled(3)?.to_vec()?, 3);
    assert!(start.elapsed() < Duration::from_secs(60));
    Ok(())
}

#[test]
#[ignore = "needs a GPU, and torch in python3"]
#[serial_test::serial]
fn python_reads_the_right_values_only_with_the_wait() -> Result<()> {
    IpcTensor::new(&filled(0)?)?;
    for (flags, number) in [(&[][..], 5), (&["--no-wait"], 6)] {
        let mut python = Peer::start(
            Command::new("python3")
                .args(["-c", include_str!("../../examples/open_tensor.py")])
                .args(flags),
        )?;
        assert_eq!(python.hear(), "ready");
        let x = filled(number)?;
        stall(&current()?, STALL)?;
        let shared = IpcTensor::new(&x)?;
        python.say(shared.handle())?;
        let found = python.hear();
        assert_eq!(found == format!("{number}.0 {number}.0"), flags.is_empty(), "{found}");
    }
    Ok(())
}
