//! The manual's worked example is what the compiler makes.

use super::*;
use crate::formula;

const PAGE: &str = include_str!("../../../docs/fusion.md");

fn rms_norm(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let scale = formula!(x.square()?.mean_keepdim(-1) + 1e-6)?.rsqrt()?;
    formula!(x * scale * weight)
}

#[test]
fn the_page_on_fusion_shows_the_real_kernel() -> Result<()> {
    let mut dice = Dice::new(0);
    let x = dice.tensor(&[4096, 1024], DType::F32, Device::Cpu)?;
    let weight = dice.tensor(&[1024], DType::F32, Device::Cpu)?;
    let case = Case::new("norm", Device::Cpu, H100, move || Ok(vec![rms_norm(&x, &weight)?]))?;
    let [kernel] = case.fused.kernels()[..] else { panic!("{}", case.fused) };
    let excerpt =
        PAGE.split("```").find_map(|block| block.strip_prefix("cpp\n")).expect("it has one");
    let mut source = kernel.source.lines().map(str::trim);
    for shown in excerpt.lines().filter_map(|line| line.split("//").next()) {
        assert!(source.any(|line| line == shown.trim()), "no `{shown}` in:\n{}", kernel.source);
    }
    assert!(PAGE.contains(&kernel.name));
    Ok(())
}
