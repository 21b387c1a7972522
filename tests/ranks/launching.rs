//! The launcher.

use std::fs;
use std::process::Command;

use flodl::distributed::launch;
use flodl::{ErrorKind, Result};

use crate::assert_fails;
use crate::spawn::on_ranks;

#[test]
fn one_failure_stops_the_other_ranks() -> Result<()> {
    let (folder, mut command) = (tempfile::tempdir()?, Command::new("sh"));
    let script = "if [ $RANK = 1 ]; then exit 7; fi; echo $$ >$RANK; exec sleep 600";
    command.args(["-c", script]).current_dir(&folder);
    assert_fails(launch(3, command), ErrorKind::Distributed, &["rank 1", "7"]);
    for rank in ["0", "2"] {
        let process = fs::read_to_string(folder.path().join(rank))?;
        assert!(!fs::exists(format!("/proc/{}", process.trim()))?);
    }
    assert_fails(launch(0, Command::new("true")), ErrorKind::InvalidArgument, &["0 ranks"]);
    assert_fails(launch(2, Command::new("/no/such/program")), ErrorKind::Io, &["/no/such/program"]);
    Ok(())
}

#[test]
fn the_launcher_and_its_ranks_listen_on_loopback_only() -> Result<()> {
    on_ranks(&[2], |group| {
        let table = fs::read_to_string("/proc/self/net/tcp")?
            + &fs::read_to_string("/proc/self/net/tcp6").unwrap_or_default();
        let rows =
            Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace())));
        for process in [std::process::id(), std::os::unix::process::parent_id()] {
            let files = fs::read_dir(format!("/proc/{process}/fd"))?.flatten();
            let files = Vec::from_iter(files.filter_map(|file| fs::read_link(file.path()).ok()));
            let is_own = |inode: &str| {
                files.iter().any(|file| *file.as_os_str() == *format!("socket:[{inode}]"))
            };
            let listening = Vec::from_iter(
                rows.iter().filter(|row| row[3] == "0A" && is_own(row[9])).map(|row| row[1]),
            );
            assert!(
                !listening.is_empty()
                    && listening.iter().all(|address| address.starts_with("0100007F:")),
                "{listening:?}"
            );
        }
        group.barrier()
    })
}
