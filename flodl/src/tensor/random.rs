//! Random numbers.

use std::cell::Cell;
use std::fmt;

use super::{Tensor, TensorOptions};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::{self, GeneratorHandle, GeneratorScope, Unset, aten};

/// Seeds the default generator of every device. The draws are PyTorch's for the same seed.
///
/// All threads share those generators. For draws that no other thread disturbs, use a
/// [`Generator`], or in a test [`with_seed`](crate::testing::with_seed).
#[track_caller]
pub fn manual_seed(seed: u64) -> Result<()> {
    raw::manual_seed(seed, Site::here("manual_seed"))
}

/// A stream of random numbers of its own, on one device.
///
/// ```
/// # use flodl::{Device, Generator};
/// let draw = || Generator::new(Device::Cpu, 7)?.randn(&[3], Default::default())?.to_vec::<f32>();
/// assert_eq!(draw()?, draw()?);
/// # Ok::<(), flodl::Error>(())
/// ```
pub struct Generator {
    pub(crate) handle: GeneratorHandle,
    device: Device,
}

thread_local! {
    static USES: Cell<u64> = const { Cell::new(0) };
}

impl Generator {
    /// A generator for tensors on `device`.
    #[track_caller]
    pub fn new(device: Device, seed: u64) -> Result<Self> {
        Ok(Self {
            handle: GeneratorHandle::new(device, seed, Site::here("Generator::new"))?,
            device,
        })
    }

    /// Where it draws.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Runs `body` with this generator in place of the default ones, for every random operation of
    /// this thread. A draw on another device is then an error. The dropout inside fused
    /// attention keeps to the default generators.
    pub fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        Self::scope_of(std::slice::from_ref(self), body)
    }

    /// The same, with a generator for each of several devices.
    pub(crate) fn scope_of<R>(generators: &[Self], body: impl FnOnce() -> R) -> R {
        let all = generators.iter().map(|own| (own.device, own.used().clone())).collect();
        GeneratorScope::enter(Some(GeneratorScope(all)), body)
    }

    fn used(&self) -> &GeneratorHandle {
        USES.set(USES.get() + 1);
        &self.handle
    }

    /// How often this thread has drawn from a generator of its own, or entered the scope of one.
    pub(crate) fn uses() -> u64 {
        USES.get()
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("device", &self.device).finish_non_exhaustive()
    }
}

/// Each row is a function of `Tensor`, which uses the default or the scoped generator, and a method of
/// `Generator`.
macro_rules! draws {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) on $device:expr => |$generator:ident| $call:expr;)*) => {
        /// # Random creation
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name($($argument: $type),*) -> Result<Tensor> {
                let $generator = GeneratorHandle::scoped($device);
                $call
            }
        )*}

        impl Generator {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, $($argument: $type),*) -> Result<Tensor> {
                let $generator = self.used();
                $call
            }
        )*}
    };
}

draws! {
    /// Draws from the uniform distribution on [0, 1).
    fn rand(shape: &[usize], options: TensorOptions) on options.device =>
        |generator| aten!("rand.generator", shape, generator, options.dtype, Unset, options.device);
    /// Draws from the standard normal distribution.
    fn randn(shape: &[usize], options: TensorOptions) on options.device =>
        |generator| aten!("randn.generator", shape, generator, options.dtype, Unset, options.device);
    /// Draws `i64` values from `low` up to, but without, `high`.
    fn randint(low: i64, high: i64, shape: &[usize], device: Device) on device =>
        |generator| aten!("randint.low_generator", low, high, shape, generator, DType::I64, Unset, device);
    /// The `i64` values below `n` in a random order.
    fn randperm(n: usize, device: Device) on device =>
        |generator| aten!("randperm.generator", n, generator, DType::I64, Unset, device);
}

/// Methods that draw on their tensor's device. The generator is the operator's last argument.
macro_rules! fills {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $op:literal;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, $($argument: $type),*) -> Result<$result> {
            let generator = GeneratorHandle::scoped(self.device());
            aten!(Site::here(stringify!($name)) => $op, self, $($argument,)* generator)
        }
    )*};
}

/// # Random filling and dropout
impl Tensor {
    fills! {
        /// Uniform draws on [0, 1), with this tensor's shape, dtype and device.
        fn rand_like() -> Self = "rand_like.generator";
        /// Standard normal draws, with this tensor's shape, dtype and device.
        fn randn_like() -> Self = "randn_like.generator";
        /// Fills the tensor from the uniform distribution on [`low`, `high`).
        fn uniform_(low: f64, high: f64) -> () = "uniform_";
        /// Fills the tensor from a normal distribution.
        fn normal_(mean: f64, std: f64) -> () = "normal_";
        /// Fills the tensor with one with probability `p`, else zero.
        fn bernoulli_(p: f64) -> () = "bernoulli_.float";
        /// Fills the tensor from an exponential distribution.
        fn exponential_(rate: f64) -> () = "exponential_";
    }

    /// One with each element's probability, else zero.
    #[track_caller]
    pub fn bernoulli(&self) -> Result<Self> {
        self.check_probabilities(Site::here("bernoulli"))?;
        aten!("bernoulli", self, GeneratorHandle::scoped(self.device()))
    }

    /// `count` indices from each row, with its elements as their weights.
    #[track_caller]
    pub fn multinomial(&self, count: usize, with_replacement: bool) -> Result<Self> {
        let site = Site::here("multinomial");
        self.check_on_gpu("each row must be finite, not negative and not all zero", site, || {
            let valid = self.isfinite()?.logical_and(&self.ge(0)?)?;
            valid.logical_and(&self.sum_keepdim(-1)?.gt(0)?)
        })?;
        aten!("multinomial", self, count, with_replacement, GeneratorHandle::scoped(self.device()))
    }

    /// Like [`dropout`](Self::dropout), for whole channels (axis 1) of each sample.
    #[track_caller]
    pub fn feature_dropout(&self, p: f64, training: bool) -> Result<Self> {
        check_probability(p, Site::here("feature_dropout"))?;
        if is_scoped_dropout(p, training) && self.ndim() >= 2 {
            let mut shape = self.shape();
            shape[2..].fill(1);
            return self.drop_by(&Self::zeros(&shape, self.options())?, p);
        }
        aten!("feature_dropout", self, p, training)
    }

    /// If `training`, zeroes each element with probability `p` and divides the rest by `1 - p`.
    #[track_caller]
    pub fn dropout(&self, p: f64, training: bool) -> Result<Self> {
        check_probability(p, Site::here("dropout"))?;
        if is_scoped_dropout(p, training) {
            return self.drop_by(&self.zeros_like()?, p);
        }
        aten!("dropout", self, p, training)
    }

    #[track_caller]
    fn drop_by(&self, mask: &Self, p: f64) -> Result<Self> {
        mask.bernoulli_(1.0 - p)?;
        self * (mask / (1.0 - p))
    }
}

/// libtorch's dropout takes no generator.
fn is_scoped_dropout(p: f64, training: bool) -> bool {
    training && p > 0.0 && p < 1.0 && GeneratorScope::current().is_some()
}

pub(crate) fn check_probability(p: f64, site: Site) -> Result<()> {
    ensure!((0.0..=1.0).contains(&p), site, InvalidArgument, "{p} is not a probability, 0 to 1");
    Ok(())
}
