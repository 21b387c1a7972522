//! Operators whose result at each index comes from their arguments at that index.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Rule, Signature, gradients};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Function, Loop, Val};
use crate::fusion::program::{Arg, Program};
use crate::scalar::Scalar;

pub(super) type Formula = for<'a> fn(&Point<'a>) -> Option<Val<'a>>;

/// Which dtypes a formula is right for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Domain {
    Reals,
    /// Integers too.
    Numbers,
    /// Anything, and its result is a `bool` whatever its arguments are.
    Test,
    Any,
}

/// The arguments of a call at one index, in the dtype that it computes in.
pub(super) struct Point<'a> {
    pub call: &'a Signature<'a>,
    builder: &'a Builder,
    pub dtype: DType,
}

impl<'a> Point<'a> {
    pub fn x(&self, name: &str) -> Option<Val<'a>> {
        self.call.value(name, self.dtype, self.builder)
    }

    /// Like [`x`](Self::x), but a number too is rounded to the dtype.
    pub fn rounded(&self, name: &str) -> Option<Val<'a>> {
        Some(self.x(name)?.to(self.dtype))
    }

    pub fn truth(&self, name: &str) -> Option<Val<'a>> {
        self.call.value(name, DType::Bool, self.builder)
    }

    fn unary(&self, function: Function) -> Option<Val<'a>> {
        Some(self.x("self")?.apply(function))
    }

    /// `base + sign · alpha · other`.
    fn combined(&self, base: &str, sign: f64, other: &str) -> Option<Val<'a>> {
        let (base, other) = (self.x(base)?, self.x(other)?);
        Some(match self.call.real("alpha").unwrap_or(1.0) * sign {
            1.0 => base + other,
            -1.0 => base - other,
            _ => other.mul_add(self.x("alpha")? * sign, base),
        })
    }

    fn clamped(&self, least: &str, most: &str) -> Option<Val<'a>> {
        let mut x = self.x("self")?;
        for (name, function) in [(least, Function::Maximum), (most, Function::Minimum)] {
            if !self.call.is_unset(name) {
                x = x.with(function, self.x(name)?);
            }
        }
        Some(x)
    }

    pub fn sigmoid(&self, x: Val<'a>) -> Val<'a> {
        sigmoid(x, self.dtype)
    }
}

pub(super) fn sigmoid(x: Val<'_>, dtype: DType) -> Val<'_> {
    let inverse = exp(-x, dtype) + 1.0;
    if dtype.size() == 2 { inverse.apply(Function::QuickReciprocal) } else { 1.0 / inverse }
}

/// As precise as a result of `dtype` needs.
pub(super) fn exp(x: Val<'_>, dtype: DType) -> Val<'_> {
    x.apply(if dtype.size() == 2 { Function::QuickExp } else { Function::Exp })
}

/// GELU's approximation is `x · sigmoid(x · (LINEAR + CUBIC · x²))`, which is the usual formula with
/// no `1 + tanh` to lose the digits of small results.
pub(super) const GELU_LINEAR: f64 = 2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;
pub(super) const GELU_CUBIC: f64 = 0.044715 * GELU_LINEAR;

/// The probability that a normal variable is below `x`, exactly or as GELU approximates it.
pub(super) fn normal_below<'a>(p: &Point<'a>, x: Val<'a>, approximation: &str) -> Option<Val<'a>> {
    match approximation {
        "none" if p.dtype.size() == 2 => {
            let tail = quick_normal_tail(x, p.dtype);
            Some(tail.if_else(x.lt(0.0), 1.0 - tail))
        }
        "none" => Some((x * FRAC_1_SQRT_2).apply(Function::Erf).mul_add(0.5, 0.5)),
        "tanh" => Some(p.sigmoid(x * (x * x).mul_add(GELU_CUBIC, GELU_LINEAR))),
        _ => None,
    }
}

/// The probability that a normal variable is above `|x|`, to within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
/// It takes fewer instructions than `erf`, and GELU's gradient needs the same exponential.
fn quick_normal_tail(x: Val<'_>, dtype: DType) -> Val<'_> {
    const TERMS: [f64; 5] = [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530];
    let t = x.apply(Function::Abs).mul_add(0.2316419, 1.0).apply(Function::QuickReciprocal);
    let [first, second, rest @ ..] = TERMS.map(|term| term * NORMAL_PEAK);
    let series = rest.into_iter().fold(t.mul_add(first, second), |sum, term| sum.mul_add(t, term));
    series * t * bell(x, dtype)
}

/// The normal density is `NORMAL_PEAK · bell(x)`.
pub(super) const NORMAL_PEAK: f64 = 0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;

pub(super) fn bell(x: Val<'_>, dtype: DType) -> Val<'_> {
    exp(x * x * -0.5, dtype)
}

pub(super) fn mish_gate(x: Val<'_>) -> Val<'_> {
    x.apply(Function::Exp).apply(Function::Log1p).apply(Function::Tanh)
}

pub(super) fn rule(name: &str) -> Option<Rule> {
    formula(name).map(|_| lower as Rule)
}

fn formula(name: &str) -> Option<(Domain, Formula)> {
    use Domain::{Any, Numbers, Reals, Test};
    use Function as F;
    Some(match name {
        "add" => (Numbers, |p| p.combined("self", 1.0, "other")),
        "sub" => (Numbers, |p| p.combined("self", -1.0, "other")),
        "rsub" => (Numbers, |p| p.combined("other", -1.0, "self")),
        "mul" => (Numbers, |p| Some(p.x("self")? * p.x("other")?)),
        "div" => (Reals, quotient),
        "neg" => (Numbers, |p| Some(-p.x("self")?)),
        "addcmul" => (Reals, |p| {
            Some((p.x("tensor1")? * p.x("tensor2")?).mul_add(p.x("value")?, p.x("self")?))
        }),
        "addcdiv" => (Reals, |p| {
            Some((p.x("tensor1")? / p.x("tensor2")?).mul_add(p.x("value")?, p.x("self")?))
        }),
        "lerp" => (Reals, |p| Some(lerp(p.x("self")?, p.x("end")?, p.x("weight")?))),
        "pow" => (Reals, power),
        "reciprocal" => (Reals, |p| Some(1.0 / p.x("self")?)),
        "sign" | "sgn" => (Numbers, |p| p.x("self").map(|x| x.gt(0.0).to(p.dtype) - x.lt(0.0))),
        "abs" => (Reals, |p| p.unary(F::Abs)),
        "floor" => (Reals, |p| p.unary(F::Floor)),
        "ceil" => (Reals, |p| p.unary(F::Ceil)),
        "sqrt" => (Reals, |p| p.unary(F::Sqrt)),
        "rsqrt" => (Reals, |p| p.unary(F::Rsqrt)),
        "exp" => (Reals, |p| p.unary(F::Exp)),
        "exp2" => (Reals, |p| p.unary(F::Exp2)),
        "log2" => (Reals, |p| p.unary(F::Log2)),
        "expm1" => (Reals, |p| p.unary(F::Expm1)),
        "log" => (Reals, |p| p.unary(F::Log)),
        "log1p" => (Reals, |p| p.unary(F::Log1p)),
        "sin" => (Reals, |p| p.unary(F::Sin)),
        "cos" => (Reals, |p| p.unary(F::Cos)),
        "tanh" => (Reals, |p| p.unary(F::Tanh)),
        "erf" => (Reals, |p| p.unary(F::Erf)),

        "maximum" => (Numbers, |p| Some(p.x("self")?.with(F::Maximum, p.x("other")?))),
        "minimum" => (Numbers, |p| Some(p.x("self")?.with(F::Minimum, p.x("other")?))),
        "clamp_min" => (Numbers, |p| Some(p.x("self")?.with(F::Maximum, p.x("min")?))),
        "clamp_max" => (Numbers, |p| Some(p.x("self")?.with(F::Minimum, p.x("max")?))),
        "clamp" => (Numbers, |p| p.clamped("min", "max")),
        "hardtanh" => (Numbers, |p| p.clamped("min_val", "max_val")),
        "relu" => (Numbers, |p| Some(p.x("self")?.with(F::Maximum, 0.0))),
        "leaky_relu" => (Reals, |p| Some(leaky(p.x("self")?, p.x("negative_slope")?))),
        "_prelu_kernel" => (Reals, |p| Some(leaky(p.x("self")?, p.x("weight")?))),
        "sigmoid" => (Reals, |p| Some(p.sigmoid(p.x("self")?))),
        "silu" => (Reals, |p| p.x("self").map(|x| x * p.sigmoid(x))),
        "gelu" => (Reals, |p| {
            Some(p.x("self")? * normal_below(p, p.x("self")?, p.call.text("approximate")?)?)
        }),
        "mish" => (Reals, |p| p.x("self").map(|x| x * mish_gate(x))),
        "threshold" => (Reals, |p| {
            Some(p.x("value")?.if_else(p.x("self")?.le(p.rounded("threshold")?), p.x("self")?))
        }),
        "elu" => (Reals, |p| {
            let below = (p.x("self")? * p.x("input_scale")?).apply(F::Expm1) * p.x("alpha")?;
            Some(below.if_else(p.x("self")?.le(0.0), p.x("self")?) * p.x("scale")?)
        }),
        "hardsigmoid" => (Reals, |p| ramp(p, p.x("self")?)),
        "hardswish" => (Reals, |p| Some(p.x("self")? * ramp(p, p.x("self")?)?)),
        "softplus" => (Reals, |p| {
            let scaled = p.x("self")? * p.x("beta")?;
            let smooth = scaled.apply(F::Exp).apply(F::Log1p) / p.x("beta")?;
            Some(p.x("self")?.if_else(scaled.gt(p.x("threshold")?), smooth))
        }),

        "where" => (Any, |p| Some(p.x("self")?.if_else(p.truth("condition")?, p.x("other")?))),
        "masked_fill" => (Any, |p| Some(p.x("value")?.if_else(p.truth("mask")?, p.x("self")?))),
        "bitwise_and" => (Any, |p| Some(p.x("self")? & p.x("other")?)),
        "bitwise_or" => (Any, |p| Some(p.x("self")? | p.x("other")?)),
        "bitwise_xor" => (Any, |p| Some(p.x("self")? ^ p.x("other")?)),
        "bitwise_not" => (Any, |p| p.truth("self").filter(|_| p.dtype == DType::Bool).map(|x| !x)),
        "eq" => (Test, |p| Some(p.x("self")?.eq(p.rounded("other")?))),
        "ne" => (Test, |p| Some(!p.x("self")?.eq(p.rounded("other")?))),
        "lt" => (Test, |p| Some(p.x("self")?.lt(p.rounded("other")?))),
        "le" => (Test, |p| Some(p.x("self")?.le(p.rounded("other")?))),
        "gt" => (Test, |p| Some(p.x("self")?.gt(p.rounded("other")?))),
        "ge" => (Test, |p| Some(p.x("self")?.ge(p.rounded("other")?))),
        "isnan" => (Test, |p| p.x("self").map(|x| !x.eq(x))),
        "logical_not" => (Test, |p| Some(!p.truth("self")?)),
        "logical_and" => (Test, |p| Some(p.truth("self")? & p.truth("other")?)),
        "logical_or" => (Test, |p| Some(p.truth("self")? | p.truth("other")?)),
        _ => return gradients::formula(name).map(|formula| (Reals, formula)),
    })
}

fn quotient<'a>(p: &Point<'a>) -> Option<Val<'a>> {
    (!p.call.has("rounding_mode") || p.call.is_unset("rounding_mode")).then_some(())?;
    // Dividing by a number multiplies by its reciprocal, as libtorch does on a GPU.
    Some(match p.call.real("other") {
        Some(divisor) => p.x("self")? * (1.0 / divisor),
        None => p.x("self")? / p.x("other")?,
    })
}

fn leaky<'a>(x: Val<'a>, slope: Val<'a>) -> Val<'a> {
    x.if_else(x.gt(0.0), x * slope)
}

/// libtorch's kernels multiply even an `f64` by this `f32` sixth. Only a CPU's forward passes divide by 6.
pub(super) const SIXTH: f64 = (1.0_f32 / 6.0) as f64;

/// From 0 at -3 to 1 at 3.
fn ramp<'a>(p: &Point<'a>, x: Val<'a>) -> Option<Val<'a>> {
    let sixth = if p.call.result(0)?.device.is_cuda() { SIXTH } else { 1.0 / 6.0 };
    Some((x + 3.0).with(Function::Maximum, 0.0).with(Function::Minimum, 6.0) * sixth)
}

/// From the nearer end, so that both ends are exact.
fn lerp<'a>(start: Val<'a>, end: Val<'a>, weight: Val<'a>) -> Val<'a> {
    let (span, is_small) = (end - start, weight.apply(Function::Abs).lt(0.5));
    span.mul_add(weight, start).if_else(is_small, span.mul_add(weight - 1.0, end))
}

fn power<'a>(p: &Point<'a>) -> Option<Val<'a>> {
    let x = p.rounded("self")?;
    Some(match p.call.real("exponent") {
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.apply(Function::Sqrt),
        Some(-0.5) => x.apply(Function::Rsqrt),
        Some(-1.0) => 1.0 / x,
        _ => x.with(Function::Pow, p.rounded("exponent")?),
    })
}

fn lower(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let ((domain, formula), result) = (formula(call.name)?, call.result(0)?);
    let dtype = if call.in_place || domain == Domain::Test {
        common_dtype(call)?
    } else {
        result.dtype()?
    };
    match domain {
        Domain::Reals if !dtype.is_floating_point() => return None,
        Domain::Numbers if dtype == DType::Bool => return None,
        _ => {}
    }
    let builder = Builder::new(result.sizes());
    builder.store(result, formula(&Point { call, builder: &builder, dtype })?.to(dtype))?;
    Some(vec![builder.finish()])
}

/// What libtorch promotes the arguments to, in the cases where the largest tensor decides.
fn common_dtype(call: &Signature<'_>) -> Option<DType> {
    let kind = |dtype: DType| u8::from(dtype != DType::Bool) + u8::from(dtype.is_floating_point());
    let tensors = call.args.iter().filter_map(|arg| arg.as_tensor());
    let has_axes = tensors.clone().any(|tensor| !tensor.sizes().is_empty());
    let deciding = tensors.clone().filter(|tensor| tensor.sizes().is_empty() != has_axes);
    let dtypes: Vec<_> = deciding.map(|tensor| tensor.dtype()).collect::<Option<_>>()?;
    let common = *dtypes.iter().max_by_key(|&&dtype| (kind(dtype), dtype.size()))?;
    let is_rival = |&dtype: &DType| {
        dtype != common && (kind(dtype), dtype.size()) == (kind(common), common.size())
    };
    let numbers = call.args.iter().filter_map(Arg::as_number).map(|number| match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::I64,
        _ => DType::F64,
    });
    let mut all = tensors.filter_map(|tensor| tensor.dtype()).chain(numbers);
    (!dtypes.iter().any(is_rival) && all.all(|dtype| kind(dtype) <= kind(common))).then_some(common)
}
