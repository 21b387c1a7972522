//! Whole programs of kinds that no example covers. Each must learn: eagerly, and on a GPU also compiled
//! and fused.

mod gan;
mod policy;
mod sequences;

use flodl::prelude::*;
use flodl::testing::{cuda_test, test_device};
use serial_test::serial;

type Program = fn(Device, &mut CompiledStep) -> Result<()>;

fn run(program: Program, mut step: CompiledStep) -> Result<CompiledStep> {
    flodl::backend::set_num_threads(1)?;
    flodl::backend::set_deterministic(false)?;
    flodl::manual_seed(0)?;
    program(test_device(), &mut step).map(|()| step)
}

macro_rules! tests {
    ($($name:ident = $program:path;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[serial]
            fn eagerly() -> Result<()> {
                run($program, CompiledStep::new().enabled(false)).map(drop)
            }

            #[cuda_test]
            fn in_graphs() -> Result<()> {
                for fuse in [false, true] {
                    let step = run($program, CompiledStep::new().fuse(fuse))?;
                    assert!(step.eager_reasons().is_empty() && step.stats().replays > 0, "{step:?}");
                    assert_eq!(step.explain().contains("nothing is fused"), !fuse, "{}", step.explain());
                }
                Ok(())
            }
        }
    )*};
}

tests! {
    a_gan_learns_a_ring = gan::train;
    a_policy_learns_to_balance = policy::train;
    a_tagger_learns_and_resumes = sequences::train;
}
