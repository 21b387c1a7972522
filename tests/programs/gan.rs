//! WGAN-GP on a ring of radius 2: a gradient penalty, and two optimizers that share a step.

use flodl::autograd::{GradOptions, grad};
use flodl::nn::{Linear, Relu, Sequential};
use flodl::optim::Adam;
use flodl::prelude::*;

const BATCH: usize = 128;
const NOISE: usize = 4;

fn mlp(inputs: usize, outputs: usize, device: Device) -> Result<Sequential> {
    let net = Sequential::new()
        .with(Linear::new(inputs, 48)?)
        .with(Relu)
        .with(Linear::new(48, 48)?)
        .with(Relu)
        .with(Linear::new(48, outputs)?);
    net.move_to(device)?;
    Ok(net)
}

fn ring(count: usize, device: Device) -> Result<Tensor> {
    let points = Tensor::randn(&[count, 2], device.into())?;
    (2.0 * points.normalize(2.0, 1)?)? + 0.05 * points.randn_like()?
}

fn penalty(critic: &Sequential, real: &Tensor, fake: &Tensor) -> Result<Tensor> {
    let share = Tensor::rand(&[real.size(0)?, 1], real.options())?;
    let mixed = real.lerp(fake, share)?.with_grad()?;
    let score = critic.forward(&mixed)?.sum(..)?;
    let slopes = grad(&score, &[&mixed], GradOptions::default().create_graph(true))?;
    (slopes[0].norm(2.0, 1)? - 1)?.square()?.mean(..)
}

pub fn train(device: Device, step: &mut CompiledStep) -> Result<()> {
    let (generator, critic) = (mlp(NOISE, 2, device)?, mlp(2, 1, device)?);
    let adam = |net: &Sequential| Adam::builder(net.parameters(), 2e-3).betas((0.5, 0.9)).build();
    let (mut generator_opt, mut critic_opt) = (adam(&generator)?, adam(&critic)?);
    let sample = |count| generator.forward(&Tensor::randn(&[count, NOISE], device.into())?);

    for round in 1..=1500 {
        step.run([&ring(BATCH, device)?], |[real]| {
            critic_opt.zero_grad();
            let fake = no_grad(|| sample(BATCH))?;
            let distance = (critic.forward(real)?.mean(..)? - critic.forward(&fake)?.mean(..)?)?;
            (0.1 * penalty(&critic, real, &fake)? - distance)?.backward()?;
            critic_opt.step()
        })?;
        if round % 3 == 0 {
            step.run([], |[]| {
                generator_opt.zero_grad();
                (-critic.forward(&sample(BATCH)?)?.mean(..)?)?.backward()?;
                generator_opt.step()
            })?;
        }
    }

    let points = no_grad(|| sample(2000))?;
    let error: f32 = (points.norm(2.0, 1)? - 2)?.abs()?.mean(..)?.item()?;
    let angles = points.get((.., 1))?.atan2(&points.get((.., 0))?)?;
    let rarest: f32 = (angles.histc(8, -3.15, 3.15)?.amin(..)? / 2000)?.item()?;
    assert!(
        error < 0.25 && rarest > 0.06,
        "{error} off the ring, with {rarest} in its rarest eighth"
    );
    Ok(())
}
