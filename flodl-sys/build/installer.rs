//! Runs pip, or uv where there is no pip.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::Result;
use crate::platform::Platform;
use crate::wheels::WheelSet;

/// libtorch is the same in each Python's wheel, so naming one makes the user's own Python irrelevant.
const PYTHON: &str = "--python-version=3.12";

#[derive(Clone, Copy)]
pub enum Tool {
    Pip,
    Uv,
}

pub struct Installer {
    pub tool: Tool,
    /// A program, and the arguments that make it that tool.
    pub words: Vec<OsString>,
}

impl Installer {
    pub fn usual() -> Vec<Self> {
        let pips = ["python3 -m pip", "python -m pip", "pip3", "pip"].map(|line| (Tool::Pip, line));
        let lines = pips.into_iter().chain([(Tool::Uv, "uv")]);
        lines
            .map(|(tool, line)| Self { tool, words: line.split(' ').map(Into::into).collect() })
            .collect()
    }

    /// The first of `candidates` that runs.
    pub fn find(candidates: &[Self]) -> Result<&Self> {
        let works = |installer: &&Self| {
            let output = installer.command().arg("--version").stdin(Stdio::null()).output();
            output.is_ok_and(|output| output.status.success())
        };
        candidates.iter().find(works).ok_or_else(|| {
            "flodl installs libtorch with pip or uv, and there is no pip and no uv on the PATH.\n\
             Install one (on Debian or Ubuntu, `apt install python3-pip`), or set LIBTORCH to a \
             libtorch folder."
                .to_owned()
        })
    }

    /// Unpacks `set` into `staging/wheels`. The installer holds `lock` too, in case it outlives this process.
    pub fn install(
        &self,
        set: &WheelSet,
        platform: Platform,
        staging: &Path,
        lock: File,
    ) -> Result<()> {
        let (target, scratch) = (staging.join("wheels"), staging.join("tmp"));
        let output = fs::create_dir_all(&scratch).and_then(|()| {
            self.install_command(platform)
                .args(["--no-deps", "--only-binary=:all:", PYTHON, "--quiet", "--target"])
                .arg(&target)
                .args(set.requirements())
                // /tmp is often too small.
                .env("TMPDIR", scratch)
                .stdin(lock)
                .output()
        });
        let complaint = match output {
            Ok(output) if output.status.success() => match set.first_missing(&target) {
                None => return Ok(()),
                Some(wheel) => format!("  it did not give exactly {wheel}\n"),
            },
            Ok(output) => match gist(&String::from_utf8_lossy(&output.stderr)) {
                said if said.is_empty() => format!("  it ended with {}\n", output.status),
                said => said,
            },
            Err(error) => format!("  {error}\n"),
        };
        Err(self.failure(set, platform, &complaint))
    }

    /// Mirrors and proxies apply, but not settings that are meant for the user's Python packages.
    fn install_command(&self, platform: Platform) -> Command {
        let mut command = self.command();
        match self.tool {
            Tool::Pip => command
                .args(["install", "--no-compile", "--no-cache-dir", "--no-input"])
                .args(["--disable-pip-version-check", "--implementation=cp"])
                .args(pip_platforms(platform))
                // An empty value would let pip's configuration files speak.
                .env("PIP_CONSTRAINT", "/dev/null")
                .envs([("PIP_USER", "0"), ("PIP_REQUIRE_VIRTUALENV", "0")]),
            Tool::Uv => command
                .args(["pip", "install", "--no-cache"])
                .arg(format!("--python-platform={}-manylinux_2_28", platform.processor))
                .env_remove("UV_CONSTRAINT")
                .env_remove("UV_OVERRIDE")
                .env_remove("UV_TORCH_BACKEND"),
        };
        command
    }

    fn failure(&self, set: &WheelSet, platform: Platform, complaint: &str) -> String {
        let (name, offline) = match self.tool {
            Tool::Pip => ("pip", "PIP_NO_INDEX=1 PIP_FIND_LINKS"),
            Tool::Uv => ("uv", "UV_OFFLINE=1 UV_FIND_LINKS"),
        };
        let options = Vec::from_iter(pip_platforms(platform).chain(set.requirements())).join(" ");
        format!(
            "{name} could not install {}:\n{complaint}\
             Check the network, {name}'s index settings and the free disk space, and build again.\n\
             To build offline, set LIBTORCH to a libtorch folder. Or fetch the wheels elsewhere with\n  \
             pip download --no-deps {PYTHON} {options}\n\
             and build with {offline}=/their/folder.",
            set.description
        )
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        command
    }
}

/// pip takes only the tags that it is given, and these are the ones that the pinned wheels have.
fn pip_platforms(platform: Platform) -> impl Iterator<Item = String> {
    ["2014", "_2_18", "_2_25", "_2_27", "_2_28"]
        .into_iter()
        .map(move |glibc| format!("--platform=manylinux{glibc}_{}", platform.processor))
}

/// The end of the output. pip's last retry warning names the network fault; its errors do not.
fn gist(output: &str) -> String {
    let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(3)..].iter().map(|line| format!("  {line}\n")).collect()
}
