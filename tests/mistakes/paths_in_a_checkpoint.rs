//! says: a checkpoint cannot hold `Vec<PathBuf>`
//! says: #[resumable(skip)]
//! not: is not a module

#[derive(flodl::checkpoint::Resumable)]
struct Run {
    classes: Vec<String>,
    files: Vec<std::path::PathBuf>,
}

fn main() {}
