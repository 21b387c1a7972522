//! The build script's choosing and installing of libtorch, with a stand-in for pip.

// Only part of each of these files is used here.
#![allow(dead_code)]

#[path = "../build/cache.rs"]
mod cache;
#[path = "../build/choose.rs"]
mod choose;
#[path = "../build/installer.rs"]
mod installer;
#[path = "../src/libtorch.rs"]
mod libtorch;
#[path = "../build/platform.rs"]
mod platform;
#[path = "../build/reuse.rs"]
mod reuse;
#[path = "../build/wheels.rs"]
mod wheels;

use std::path::Path;
use std::{fs, thread};

use cache::Cache;
use installer::{Installer, Tool};
use libtorch::Version;
use platform::Platform;
use tempfile::TempDir;
use wheels::{CPU, CUDA};

type Result<T> = std::result::Result<T, String>;

/// Counts its runs in `$HOME/runs`, and does what pip would for the files that matter.
const WORKS: &str = r#"
    echo "$* constraint=$PIP_CONSTRAINT" >> "$HOME/runs"
    for word; do
        case $word in *===*) mkdir -p "$TARGET/$(echo "${word%===*}" | tr - _)-${word#*===}.dist-info" ;; esac
    done
    case "$*" in
        *torch==*) mkdir -p "$TARGET/torch/lib"; sleep 0.2; : > "$TARGET/torch/lib/libtorch_cpu.so" ;;
        *) mkdir -p "$TARGET/nvidia"; : > "$TARGET/nvidia/libcublas.so" ;;
    esac"#;

fn home() -> TempDir {
    TempDir::with_prefix("a home with spaces").unwrap()
}

/// A cache whose pip is a shell script.
fn cache(home: &TempDir, install: &str) -> Cache {
    let script = format!(
        r#"HOME=$0; [ "$1" = --version ] && exit
        for word; do [ "$last" = --target ] && TARGET=$word; last=$word; done
        {install}"#
    );
    let pip = |words| Installer { tool: Tool::Pip, words };
    let words = vec!["sh".into(), "-c".into(), script.into(), home.path().into()];
    Cache {
        folder: home.path().join("cache"),
        platform: Platform::X86_64,
        installers: vec![pip(vec!["no-such-pip".into()]), pip(words)],
        announce: |_| {},
    }
}

fn runs(home: &TempDir) -> usize {
    fs::read_to_string(home.path().join("runs")).unwrap().lines().count()
}

fn write(path: &Path, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn builds_at_once_install_once() {
    let home = home();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert!(cache(&home, WORKS).provide(&CPU).unwrap().join(CPU.landmark).is_file())
            });
        }
    });
    assert_eq!(runs(&home), 1);
}

#[test]
fn the_cuda_set_reuses_the_cpu_set() {
    let home = home();
    cache(&home, WORKS).provide(&CPU).unwrap();
    let folder = cache(&home, WORKS).provide(&CUDA).unwrap();
    assert!(folder.join(CPU.landmark).is_file() && folder.join("nvidia/libcublas.so").is_file());
    assert_eq!(runs(&home), 2);
}

#[test]
fn what_is_installed_needs_no_pip() {
    let home = home();
    let without_pip = Cache { installers: Vec::new(), ..cache(&home, WORKS) };
    assert_says(without_pip.provide(&CPU), &["no pip", "python3-pip", "LIBTORCH"]);
    assert_eq!(cache(&home, WORKS).provide(&CPU), without_pip.provide(&CPU));
}

#[test]
fn a_failed_download_quotes_pip_and_leaves_nothing() {
    let home = home();
    let offline = cache(&home, &format!("{WORKS}; echo 'Name or service not known' >&2; exit 1"));
    assert_says(offline.provide(&CPU), &["Name or service not known", "network", "LIBTORCH"]);
    assert_says(offline.provide(&CPU), &["pip download", "torch===2.11.0", "PIP_FIND_LINKS"]);
    assert_says(cache(&home, "kill -9 $$").provide(&CPU), &["SIGKILL"]);
    let left: Vec<_> =
        fs::read_dir(&offline.folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, ["torch-2.11.0-cpu.lock"]);
}

#[test]
fn another_build_of_the_same_version_is_refused() {
    let home = home();
    let swaps = r#"mv "$TARGET/torch-2.11.0.dist-info" "$TARGET/torch-2.11.0+cpu.dist-info""#;
    let cache = cache(&home, &format!("{WORKS}; {swaps}"));
    assert_says(cache.provide(&CPU), &["did not give exactly torch 2.11.0"]);
    assert!(!cache.folder.join(CPU.folder).exists());
}

#[test]
fn each_installer_is_asked_for_the_targets_wheels_and_pip_for_no_constraint() {
    for (tool, words) in [
        (Tool::Pip, ["--platform=manylinux_2_28_aarch64", "constraint=/dev/null"]),
        (Tool::Uv, ["--python-platform=aarch64-manylinux_2_28", "pip install"]),
    ] {
        let home = home();
        let mut cache = Cache { platform: Platform::AARCH64, ..cache(&home, WORKS) };
        cache.installers[1].tool = tool;
        cache.provide(&CPU).unwrap();
        let asked = fs::read_to_string(home.path().join("runs")).unwrap();
        assert!(words.iter().all(|word| asked.contains(word)), "{asked}");
    }
}

#[test]
fn an_unsupported_system_is_told_where_to_build() {
    assert_eq!(Platform::of_target("aarch64-unknown-linux-gnu"), Ok(Platform::AARCH64));
    for target in ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-unknown-linux-musl"] {
        assert_says(Platform::of_target(target), &[target, "WSL", "container"]);
    }
}

#[test]
fn the_remains_of_an_interrupted_or_damaged_install_are_replaced() {
    let home = home();
    let cache = cache(&home, WORKS);
    write(&cache.folder.join("torch-2.11.0-cpu.partial/wheels/half"), "");
    write(&cache.folder.join("torch-2.11.0-cpu/stray"), "");
    let folder = cache.provide(&CPU).unwrap();
    assert!(folder.join(CPU.landmark).is_file());
    assert!(!folder.join("half").exists() && !folder.join("stray").exists());
}

#[test]
fn a_cache_that_cannot_be_written_says_how_to_move_it() {
    let home = home();
    write(&home.path().join("cache"), "a file");
    assert_says(cache(&home, WORKS).provide(&CPU), &["FLODL_CACHE_DIR"]);
}

/// A `site-packages` with this version of torch.
fn site(minor: u8, files: &[(&str, &str)]) -> TempDir {
    let site = home();
    let header = format!(
        "#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n#define TORCH_VERSION_PATCH 1\n"
    );
    let always = [("lib/libtorch_cpu.so", ""), ("include/torch/headeronly/version.h", &header)];
    for (name, content) in always.iter().chain(files) {
        write(&site.path().join("torch").join(name), content);
    }
    site
}

fn named(path: &Path, cuda: bool) -> Result<(libtorch::Libtorch, Version)> {
    choose::named(path, Platform::X86_64, cuda)
}

#[test]
fn libtorch_may_name_the_folder_or_the_one_above_or_below() {
    let site = site(12, &[]);
    for folder in ["", "torch", "torch/lib/"] {
        let (found, version) = named(&site.path().join(folder), false).unwrap();
        assert!(found.root.ends_with("torch") && version == Version(2, 12, 1));
    }
}

#[test]
fn a_wrong_libtorch_says_what_is_wrong_and_what_to_do() {
    let refused = |path: &Path, cuda, fault| assert_says(named(path, cuda), &[fault, "unset it"]);
    refused(Path::new("/no/such/folder"), false, "has no lib/libtorch_cpu.so");
    refused(Path::new("libtorch"), false, "not an absolute path");
    refused(site(4, &[]).path(), false, "is version 2.4.1; flodl supports 2.11 to 2.16");
    refused(site(99, &[]).path(), false, "is version 2.99.1");
    refused(site(11, &[("include/torch/headeronly/version.h", "")]).path(), false, "no headers");
    refused(site(11, &[]).path(), true, "without CUDA");
    let for_arm = site(11, &[]);
    let header = [&[0; 18][..], &183_u16.to_le_bytes()].concat();
    fs::write(for_arm.path().join("torch/lib/libtorch_cpu.so"), header).unwrap();
    refused(for_arm.path(), false, "is for aarch64, and the target is x86_64");
    let cuda_12 = [("lib/libtorch_cuda.so", ""), ("version.py", "__version__ = '2.11.1+cu128'")];
    refused(site(11, &cuda_12).path(), true, "cu128");
    assert!(named(site(11, &cuda_12).path(), false).is_ok());
}

#[test]
fn a_built_shim_is_reused_only_for_the_same_recipe_and_sources() {
    let home = home();
    let [sources, built, fetched] = ["csrc", "built", "fetched"].map(|name| home.path().join(name));
    let slot = |recipe| reuse::Slot::new(&home.path().join("shims"), recipe, &sources).unwrap();
    write(&sources.join("cuda/a.hpp"), "one");
    write(&built, "machine code");
    assert!(!slot("-O2").fetch(&fetched));
    slot("-O2").keep(&built).unwrap();
    assert!(slot("-O2").fetch(&fetched));
    assert_eq!(fs::read_to_string(&fetched).unwrap(), "machine code");
    assert!(!slot("-O3").fetch(&fetched));
    write(&sources.join("cuda/a.hpp"), "two");
    assert!(!slot("-O2").fetch(&fetched));
}

#[test]
fn a_shim_is_reused_whatever_cargo_sets_but_not_for_other_flags_or_headers() {
    let command = |flag: &str, variable: &str, value: &str| {
        let mut command = std::process::Command::new("c++");
        command.arg(flag).env(variable, value);
        command
    };
    let same = |a, b| reuse::essence(&a) == reuse::essence(&b);
    assert!(same(command("-O2", "OUT_DIR", "a"), command("-O2", "OUT_DIR", "b")));
    assert!(!same(command("-O2", "OUT_DIR", "a"), command("-O3", "OUT_DIR", "a")));
    assert!(!same(command("-O2", "CPATH", "a"), command("-O2", "CPATH", "b")));
}
