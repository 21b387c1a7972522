//! Random numbers in a fused step.

use std::rc::Rc;

use super::{Case, Dice, H100, SITE, assert_within, on_each_device, run};
use crate::autograd::checkpoint;
use crate::error::Result;
use crate::fusion::Target;
use crate::fusion::program::{Arg, Work};
use crate::raw::aten;
use crate::{DType, Device, Generator, Tensor};

const SHAPE: [usize; 2] = [512, 512];

/// What `dropout` is on a GPU.
fn dropout(x: &Tensor) -> Result<Tensor> {
    aten!("native_dropout", x, 0.25, true)
}

/// The results of `function` of ones, and the gradient of their sum.
pub(super) fn dropping(
    device: Device,
    target: Target,
    function: fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<Case> {
    let x = Tensor::ones(&SHAPE, device.into())?.with_grad()?;
    Case::new("dropout", device, target, move || {
        x.clear_grad();
        let results = function(&x)?;
        results[0].sum(..)?.backward()?;
        Ok([results, vec![x.grad().unwrap()]].concat())
    })
}

pub(super) fn two_dropouts(x: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![dropout(x)?, dropout(x)?])
}

/// Asserts that `holds` is true at this share of its places, within five deviations.
#[track_caller]
fn assert_share(holds: &Tensor, share: f64) -> Result<()> {
    let found = holds.to_dtype(DType::F64)?.mean(..)?.item::<f64>()?;
    let deviation = (share * (1.0 - share) / holds.numel() as f64).sqrt();
    assert!((found - share).abs() < 5.0 * deviation, "{found} should be {share}");
    Ok(())
}

on_each_device! {
    fn a_large_dropout_draws_independent_masks_and_passes_the_gradient_through_them(device) {
        let cases = [dropping(device, H100, two_dropouts)?];
        assert_eq!(cases[0].calls(), ["randint"; 2]);
        run(&cases)?;
        let earlier = cases[0].results[0].gt(0)?;
        run(&cases)?;
        let [first, second, grad] = &cases[0].results[..] else { unreachable!() };
        let stays = first.gt(0)?;
        assert!(first.equal(&(&stays * (1.0 / 0.75))?)? && first.equal(grad)?);
        assert_share(&stays, 0.75)?;
        for other in [earlier, second.gt(0)?, stays.roll(1, 0)?, stays.roll(1, 1)?, stays.roll(2, 1)?, stays.roll(4, 1)?] {
            assert_share(&stays.logical_and(&other)?, 0.75 * 0.75)?;
        }
        Ok(())
    }

    fn a_checkpoint_draws_the_same_numbers_again(device) {
        let (x, generator) = (Dice::new(5).tensor(&[64], DType::F64, device)?.with_grad()?, Rc::new(Generator::new(device, 5)?));
        let scoped = generator.clone();
        let step = move || {
            x.clear_grad();
            let y = scoped.scope(|| checkpoint([&x], |[x]| x.dropout(0.5, true)?.sin())?.dropout(0.5, true))?;
            y.sum(..)?.backward()?;
            Ok(vec![y, x.grad().unwrap()])
        };
        let (case, start) = (Case::new("checkpoint", device, H100, step.clone())?, generator.handle.state(SITE)?);
        let cases = [Case { expected: step().and_then(|_| step())?, ..case }];
        generator.handle.set_state(&start, SITE)?;
        run(&cases)?;
        assert_within(&cases, 1e-12)
    }

}

#[test]
fn the_mask_comes_from_philox() -> Result<()> {
    /// The upper 24 bits of the last word that its authors publish for a key and a counter of zero.
    const DRAW: u32 = 0x9b00_dbd8 >> 8;
    let keeping = |x: &Tensor| {
        let chances = [DRAW, DRAW + 1].map(|bound| f64::from(bound) / f64::from(1 << 24));
        chances.into_iter().map(|chance| aten!("native_dropout", x, 1.0 - chance, true)).collect()
    };
    let mut cases = [dropping(Device::Cpu, H100, keeping)?];
    for node in &mut cases[0].fused.program.nodes {
        if let Work::Call(seed) = &mut node.work {
            seed.args[1] = Arg::Number(1.into());
        }
    }
    run(&cases)?;
    let stays = |at: usize| cases[0].results[at].get((0, 3))?.gt(0)?.item::<bool>();
    assert_eq!([stays(0)?, stays(1)?], [false, true]);
    Ok(())
}

#[test]
fn a_small_or_an_exact_dropout_stays_with_libtorch() -> Result<()> {
    let exact = dropping(Device::Cpu, Target { is_exact: true, ..H100 }, two_dropouts)?;
    let small = dropping(Device::Cpu, H100, |x| two_dropouts(&x.narrow(0, 0, 8)?))?;
    assert!([exact, small].iter().all(|case| case.calls()[..2] == ["native_dropout"; 2]));
    Ok(())
}
