//! PPO on cart-pole, with rollouts of one fixed size so that the update can be compiled.

use flodl::nn::{Linear, Sequential, Tanh, mse_loss};
use flodl::optim::Adam;
use flodl::prelude::*;

const CARTS: usize = 16;
const STEPS: usize = 64;
const LIMIT: u32 = 200;
const GAMMA: f64 = 0.98;
const LAMBDA: f64 = 0.9;

struct CartPole {
    state: [f32; 4],
    age: u32,
}

impl CartPole {
    fn new() -> Result<Self> {
        let mut state = [0.0; 4];
        ((Tensor::rand(&[4], Default::default())? * 0.1)? - 0.05)?.copy_to_slice(&mut state)?;
        Ok(Self { state, age: 0 })
    }

    /// Pushes the cart left (0) or right (1), and says whether the episode is over.
    fn step(&mut self, action: i64) -> bool {
        let [x, speed, angle, spin] = self.state;
        let (sin, cos) = angle.sin_cos();
        let push = (if action == 1 { 10.0 } else { -10.0 } + 0.05 * spin * spin * sin) / 1.1;
        let torque = (9.8 * sin - cos * push) / (0.5 * (4.0 / 3.0 - 0.1 * cos * cos / 1.1));
        let force = push - 0.05 * torque * cos / 1.1;
        self.state =
            [x + 0.02 * speed, speed + 0.02 * force, angle + 0.02 * spin, spin + 0.02 * torque];
        self.age += 1;
        self.state[0].abs() > 2.4 || self.state[2].abs() > 0.209 || self.age == LIMIT
    }
}

#[derive(Module)]
struct Agent {
    actor: Sequential,
    critic: Sequential,
}

impl Agent {
    fn log_prob(&self, states: &Tensor, actions: &Tensor) -> Result<Tensor> {
        self.actor
            .forward(states)?
            .log_softmax(-1)?
            .gather(-1, &actions.unsqueeze(-1)?)?
            .squeeze(-1)
    }

    fn value(&self, states: &Tensor) -> Result<Tensor> {
        self.critic.forward(states)?.squeeze(-1)
    }

    /// States, actions, their log-probabilities, advantages and returns, each `[STEPS, CARTS, ..]`.
    fn rollout(
        &self,
        carts: &mut [CartPole],
        ages: &mut Vec<u32>,
        device: Device,
    ) -> Result<[Tensor; 5]> {
        let observe = |carts: &[CartPole]| {
            let values: Vec<f32> = carts.iter().flat_map(|cart| cart.state).collect();
            Tensor::from_slice(&values, &[CARTS, 4])?.to(device)
        };
        let (mut states, mut actions, mut alive) = (vec![], vec![], vec![]);
        for _ in 0..STEPS {
            let state = observe(carts)?;
            let action =
                self.actor.forward(&state)?.softmax(-1)?.multinomial(1, true)?.squeeze(-1)?;
            for (cart, action) in carts.iter_mut().zip(action.to_vec()?) {
                let done = cart.step(action);
                alive.push(!done);
                if done {
                    ages.push(std::mem::replace(cart, CartPole::new()?).age);
                }
            }
            states.push(state);
            actions.push(action);
        }
        let (states, actions) = (Tensor::stack(&states, 0)?, Tensor::stack(&actions, 0)?);
        let alive = Tensor::from_slice(&alive, &[STEPS, CARTS])?.to(device)?;
        let values = self.value(&states)?;
        let advantages = values.zeros_like()?;
        let mut next = self.value(&observe(carts)?)?;
        for t in (0..STEPS).rev() {
            let advantage = (0.1 + (GAMMA * alive.get(t)? * &next)? - values.get(t)?)?;
            next = (values.get(t)? + LAMBDA * &advantage)?;
            advantages.set_(t, advantage)?;
        }
        let (old, returns) = (self.log_prob(&states, &actions)?, (&advantages + values)?);
        let advantages = ((&advantages - advantages.mean(..)?)? / (advantages.std(.., 1)? + 1e-8))?;
        Ok([states, actions, old, advantages, returns])
    }
}

fn mlp(outputs: usize) -> Result<Sequential> {
    Ok(Sequential::new().with(Linear::new(4, 32)?).with(Tanh).with(Linear::new(32, outputs)?))
}

pub fn train(device: Device, step: &mut CompiledStep) -> Result<()> {
    let agent = Agent { actor: mlp(2)?, critic: mlp(1)? };
    agent.move_to(device)?;
    let mut optimizer = Adam::new(agent.parameters(), 1e-2)?;
    let mut learn = |[states, actions, old, advantages, returns]: [&Tensor; 5]| {
        optimizer.zero_grad();
        let ratio = (agent.log_prob(states, actions)? - old)?.exp()?;
        let gain = (&ratio * advantages)?.minimum(&(ratio.clamp(0.8, 1.2)? * advantages)?)?;
        (mse_loss(&agent.value(states)?, returns)? - gain.mean(..)?)?.backward()?;
        optimizer.step()
    };

    let mut carts = (0..CARTS).map(|_| CartPole::new()).collect::<Result<Vec<_>>>()?;
    let mut ages = Vec::new();
    for _ in 0..40 {
        let batch = no_grad(|| agent.rollout(&mut carts, &mut ages, device))?;
        (0..8).try_for_each(|_| step.run(batch.each_ref(), &mut learn))?;
    }
    // At random, an episode lasts about 20 steps.
    let best = ages.windows(20).map(|ages| ages.iter().sum::<u32>() / 20).max();
    assert!(best > Some(150), "the best 20 episodes in a row lasted {best:?} steps");
    Ok(())
}
