//! What the examples with a command line have in common.

use std::process::ExitCode;

use flodl::Device;

pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// For `--device`.
pub fn parse_device(text: &str) -> Result<Device, String> {
    text.parse().map_err(|error: flodl::Error| error.message().to_owned())
}

/// Prints an error as a sentence, where returning it from `main` would quote it.
pub fn exit_code(outcome: Fallible<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
