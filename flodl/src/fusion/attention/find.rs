//! Finds attention among a program's calls. It starts at a softmax, and follows the scores both ways.

use std::collections::BTreeSet;

use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::program::{Arg, Call, Kind, Operand, Product, Program};
use crate::scalar::Scalar;

/// With fewer keys, the fused kernels leave most of a tile empty.
const FEWEST_KEYS: usize = 128;
const LEAST_BYTES_IN_LAUNCHES: usize = 4;

/// The factors are batches of matrices, as `bmm` has them.
pub(super) struct Attention {
    pub query: Operand,
    pub turned_key: Operand,
    pub value: Operand,
    pub output: Operand,
    /// Of the scores: `[batch, heads, queries, keys]`.
    pub shape: [usize; 4],
    pub scale: f64,
    /// The biases and masks applied to the scores, last first.
    pub terms: Vec<Term>,
    pub dropout: f64,
    /// The node that makes the output.
    pub forward_at: usize,
    pub gradients: Option<Gradients>,
    pub replaced: BTreeSet<usize>,
}

/// What is added to the scores.
pub(super) struct Term {
    pub operand: Operand,
    /// The operand's multiplier. `None` for a boolean mask, which adds minus infinity where it is true.
    pub factor: Option<f64>,
    /// The shape that it is broadcast to.
    pub sizes: Vec<usize>,
}

pub(super) struct Gradients {
    pub of_output: Operand,
    /// The gradients of the query, the transposed key, the value and the softmax's input, each if the program uses it.
    pub wanted: [Option<Operand>; 4],
    /// The first node of the backward pass.
    pub at: usize,
}

pub(super) fn all(program: &Program, target: &Target) -> Vec<Attention> {
    let is_softmax =
        |at: &usize| program.nodes[*at].as_call().is_some_and(|call| call.op.name() == "_softmax");
    let softmaxes = Vec::from_iter((0..program.nodes.len()).filter(is_softmax));
    let users = if softmaxes.is_empty() { Vec::new() } else { program.users() };
    let each = softmaxes.into_iter().filter_map(|softmax| {
        Search { program, users: &users, replaced: BTreeSet::new(), scores: Vec::new() }
            .around(softmax, target)
    });
    each.collect()
}

struct Search<'a> {
    program: &'a Program,
    users: &'a [Vec<usize>],
    replaced: BTreeSet<usize>,
    /// The score-sized tensors that the replacement eliminates.
    scores: Vec<&'a Operand>,
}

fn tensor<'a>(call: &'a Call, name: &str) -> Option<&'a Operand> {
    call.arg(name)?.as_tensor()
}

fn real(call: &Call, name: &str) -> Option<f64> {
    match call.arg(name)?.as_number()? {
        Scalar::Int(number) => Some(number as f64),
        Scalar::Float(number) => Some(number),
        _ => None,
    }
}

fn result(call: &Call) -> Option<&Operand> {
    call.results.first()?.as_ref()
}

/// What the call multiplies its first argument by, if it does nothing else but round.
fn factor(call: &Call) -> Option<f64> {
    match call.stem().trim_end_matches('_') {
        "clone" | "_to_copy" => {
            result(call)?.form.plain_dtype()?.is_floating_point().then_some(1.0)
        }
        "mul" => real(call, "other"),
        "div" if call.arg("rounding_mode").is_none() => Some(1.0 / real(call, "other")?),
        _ => None,
    }
}

fn turned(matrices: &Operand) -> Operand {
    let mut turned = matrices.clone();
    turned.form.layout.sizes.swap(1, 2);
    turned.form.layout.strides.swap(1, 2);
    turned
}

fn is_same(a: &Operand, b: &Operand) -> bool {
    a.buffer == b.buffer && a.form.reads_as(&b.form)
}

/// Whether both are all of one buffer in row-major order, whatever their shapes.
fn is_whole(view: &Operand, of: &Operand) -> bool {
    view.is_contiguous()
        && (view.buffer, view.form.layout.offset, view.numel()) == (of.buffer, 0, of.numel())
}

impl<'a> Search<'a> {
    fn call(&self, at: usize) -> &'a Call {
        self.program.nodes[at].as_call().expect("there are no loops yet")
    }

    /// Lists `scores` for elimination, and returns it if it is contiguous from the start of a temporary buffer.
    fn take(&mut self, scores: &'a Operand) -> Option<&'a Operand> {
        self.scores.push(scores);
        (is_whole(scores, scores) && self.program.buffers[scores.buffer].is_temporary())
            .then_some(scores)
    }

    /// The last node before `reader` that writes `scores`, if it writes all of them. It is added to `replaced`.
    fn writer(&mut self, scores: &'a Operand, reader: usize) -> Option<(usize, &'a Call)> {
        let writes = |at: &&usize| {
            **at < reader && self.program.nodes[**at].uses().contains(&(scores.buffer, true))
        };
        let at = *self.users[scores.buffer].iter().rfind(writes)?;
        self.replaced.insert(at);
        is_whole(result(self.call(at))?, self.take(scores)?).then(|| (at, self.call(at)))
    }

    /// The nodes after `writer` that use the buffer of these scores.
    fn readers(&self, scores: &Operand, writer: usize) -> impl Iterator<Item = (usize, &'a Call)> {
        self.users[scores.buffer]
            .iter()
            .filter(move |&&at| at > writer)
            .map(|&at| (at, self.call(at)))
    }

    /// The first `bmm` after `writer` whose operands satisfy `matches`. It is added to `replaced`.
    fn product(
        &mut self,
        scores: &Operand,
        writer: usize,
        matches: impl Fn(&Operand, &Operand) -> bool,
    ) -> Option<(usize, &'a Call)> {
        let is_it = |(_, call): &(usize, &Call)| {
            call.op.name() == "bmm"
                && matches!(call.kind(), Kind::Product(Product { left, right, .. }) if matches(left, right))
        };
        let found = self.readers(scores, writer).find(is_it);
        found.inspect(|(at, _)| _ = self.replaced.insert(*at))
    }

    fn around(mut self, softmax: usize, target: &Target) -> Option<Attention> {
        let (input, weights) = (tensor(self.call(softmax), "self")?, result(self.call(softmax))?);
        let shape = match *input.sizes() {
            [matrices, queries, keys] => [matrices, 1, queries, keys],
            _ => input.sizes().try_into().ok()?,
        };
        let is_last = [-1, input.sizes().len() as i64 - 1]
            .contains(&self.call(softmax).arg("dim")?.as_integer()?);
        let is_large = shape[3] >= FEWEST_KEYS
            && input.form.bytes() >= LEAST_BYTES_IN_LAUNCHES * target.launch_bytes;
        (is_last && is_large).then_some(())?;
        self.replaced.insert(softmax);

        let (first, scale, terms) = self.scoring(input, softmax)?;
        let (mut mixed, mut at, mut dropout) = (self.take(weights)?, softmax, None);
        let (forward_at, last) = loop {
            let (next, call) = self.readers(mixed, at).next()?;
            is_whole(call.operands().next()?.0, mixed).then_some(())?;
            self.replaced.insert(next);
            match call.op.name() {
                "bmm" => break (next, call),
                "native_dropout"
                    if dropout.is_none() && call.arg("train")? != &Arg::Number(false.into()) =>
                {
                    dropout = Some(call)
                }
                _ => (factor(call)? == 1.0).then_some(())?,
            }
            (mixed, at) = (self.take(result(call)?)?, next);
        };
        let (query, turned_key) = (tensor(first, "self")?, tensor(first, "mat2")?);
        let (mixed, value) = (tensor(last, "self")?, tensor(last, "mat2")?);
        let sizes = [shape[0] * shape[1], shape[2], shape[3]];
        let is_plain = matches!(query.form.plain_dtype()?, DType::F16 | DType::BF16 | DType::F32)
            && (query.form.plain_dtype(), query.device)
                == (value.form.plain_dtype(), self.program.device)
            && [result(first)?, mixed].iter().all(|scores| scores.sizes() == sizes);
        // A checkpoint must draw the same mask again.
        (is_plain
            && scale > 0.0
            && scale.is_finite()
            && (dropout.is_none() || self.program.rng_restores.is_empty()))
        .then_some(())?;
        let mask = dropout.and_then(|call| call.results.get(1)?.as_ref());
        self.scores.extend(mask);

        let mut found = Attention {
            query: query.clone(),
            turned_key: turned_key.clone(),
            value: value.clone(),
            output: result(last)?.clone(),
            shape,
            scale,
            terms,
            dropout: dropout
                .map_or(Some(0.0), |call| real(call, "p"))
                .filter(|p| (0.0..1.0).contains(p))?,
            forward_at,
            gradients: None,
            replaced: BTreeSet::new(),
        };
        let is_backward = |(_, call): &(usize, &Call)| call.op.name() == "_softmax_backward_data";
        let backward = self.readers(weights, softmax).find(is_backward);
        if let Some((backward, _)) = backward {
            found.gradients = Some(self.gradients(backward, &found, (weights, mixed, mask))?);
        }
        self.is_closed(&found).then_some(Attention { replaced: self.replaced, ..found })
    }

    /// Walks back from a softmax's input to the query-key `bmm`. Returns that call, the total scale, and the terms.
    fn scoring(
        &mut self,
        mut scores: &'a Operand,
        mut at: usize,
    ) -> Option<(&'a Call, f64, Vec<Term>)> {
        let (mut scale, mut terms) = (1.0, Vec::new());
        loop {
            let (writer, call) = self.writer(scores, at)?;
            let sizes = result(call)?.sizes().to_vec();
            let term = |name, factor| {
                let operand = tensor(call, name).filter(|own| {
                    own.form.plain_dtype().is_some() && own.device == scores.device
                })?;
                Some(Term { operand: operand.clone(), factor, sizes: sizes.clone() })
            };
            match call.stem().trim_end_matches('_') {
                "bmm" => return Some((call, scale, terms)),
                "add" => {
                    terms.push(term("other", Some(scale * real(call, "alpha").unwrap_or(1.0)))?)
                }
                "masked_fill" if real(call, "value")? == f64::NEG_INFINITY => {
                    terms.push(term("mask", None)?)
                }
                _ => scale *= factor(call).filter(|&factor| factor > 0.0)?,
            }
            (scores, at) = (tensor(call, "self").filter(|own| own.sizes() == sizes)?, writer);
        }
    }

    /// Matches the backward pass, walking both ways from the softmax's backward node. `weights` is the softmax's
    /// result, `mixed` the tensor that multiplied the value, and `mask` that of a dropout between the two.
    fn gradients(
        &mut self,
        backward: usize,
        forward: &Attention,
        (weights, mixed, mut mask): (&Operand, &Operand, Option<&Operand>),
    ) -> Option<Gradients> {
        let call = self.call(backward);
        is_same(tensor(call, "output")?, weights).then_some(())?;
        self.replaced.insert(backward);
        let (mut scores, mut at) = (tensor(call, "grad_output")?, backward);
        let of_output = loop {
            let (writer, call) = self.writer(scores, at)?;
            at = writer;
            match call.op.name() {
                "bmm" => {
                    break tensor(call, "self").filter(|_| {
                        tensor(call, "mat2")
                            .is_some_and(|own| is_same(own, &turned(&forward.value)))
                    })?;
                }
                "native_dropout_backward" => {
                    is_same(mask.take()?, tensor(call, "mask")?).then_some(())?
                }
                _ => (factor(call)? == 1.0).then_some(())?,
            }
            scores = call.operands().next()?.0;
        };
        mask.is_none().then_some(())?;
        let is_for_value = |left: &Operand, right: &Operand| {
            is_same(left, &turned(mixed)) && is_same(right, of_output)
        };
        let of_value = self.product(mixed, forward.forward_at, is_for_value);

        // Masked scores have no gradient in any case, so a mask changes nothing on the way to the factors.
        let (start, mut scale, mut chain) =
            (result(call).filter(|own| is_whole(own, own))?, 1.0, BTreeSet::new());
        let is_mask = |call: &Call| {
            let masks = forward.terms.iter().filter(|term| term.factor.is_none());
            let is_known = |own| {
                masks.clone().any(|term| {
                    is_same(&term.operand, own)
                        && result(call).is_some_and(|to| to.sizes() == term.sizes)
                })
            };
            call.stem() == "masked_fill"
                && real(call, "value") == Some(0.0)
                && tensor(call, "mask").is_some_and(is_known)
        };
        let (mut scores, mut writer, mut passed) = (start, backward, vec![start]);
        while !self.readers(scores, writer).any(|(_, call)| call.op.name() == "bmm") {
            let step = |(at, call): (usize, &'a Call)| {
                let keeps_size = is_whole(tensor(call, "self")?, scores)
                    && result(call).is_some_and(|own| is_whole(own, own));
                (keeps_size && !call.writes_in_place()).then_some((
                    at,
                    call,
                    if is_mask(call) { 1.0 } else { factor(call)? },
                ))
            };
            let (next, call, factor) = self.readers(scores, writer).find_map(step)?;
            (scores, writer, scale) = (result(call)?, next, scale * factor);
            chain.insert(next);
            passed.push(scores);
        }
        let is_scores = |own: &Operand| is_whole(own, scores) && own.sizes() == mixed.sizes();
        let of_query = self.product(scores, writer, |left, right| {
            is_scores(left) && is_same(right, &turned(&forward.turned_key))
        });
        let of_key = self.product(scores, writer, |left, right| {
            is_same(left, &turned(&forward.query)) && is_scores(right)
        });
        ((scale / forward.scale - 1.0).abs() < 1e-9 && (of_query.is_some() || of_key.is_some()))
            .then_some(())?;

        // Whatever else uses the scores' gradient, such as that of a bias, goes on as it was.
        let is_ours = |at: &usize| chain.contains(at) || self.replaced.contains(at);
        let is_shared = passed.iter().any(|own| {
            !self.program.buffers[own.buffer].is_temporary()
                || !self.users[own.buffer].iter().all(is_ours)
        });
        let is_changed = |own: &&Operand| {
            self.users[own.buffer]
                .iter()
                .any(|&at| self.call(at).changed().any(|buffer| buffer == own.buffer))
        };
        (!(passed.iter().any(is_changed) || is_shared && forward.terms.is_empty())).then_some(())?;
        if !is_shared {
            self.replaced.extend(chain);
        }
        let [query, key, value] = [of_query, of_key, of_value].map(|own| result(own?.1).cloned());
        let at = of_value.map_or(at, |(own, _)| own.min(at));
        Some(Gradients {
            of_output: of_output.clone(),
            wanted: [query, key, value, is_shared.then(|| start.clone())],
            at,
        })
    }

    /// Whether only replaced nodes use the scores, no input changes between those nodes, and all are on one stream.
    fn is_closed(&self, found: &Attention) -> bool {
        let (Some(&first), Some(&last)) = (self.replaced.first(), self.replaced.last()) else {
            return false;
        };
        let nodes = &self.program.nodes;
        let is_unseen = |own: &&Operand| {
            self.program.buffers[own.buffer].is_temporary()
                && self.users[own.buffer].iter().all(|at| self.replaced.contains(at))
        };
        let is_steady = |own: &&Operand| {
            let mut meanwhile =
                self.users[own.buffer].iter().filter(|at| (first..=last).contains(at));
            let is_seed = found
                .gradients
                .as_ref()
                .filter(|gradients| gradients.of_output.buffer == own.buffer);
            let from = is_seed.map_or(first, |gradients| gradients.at);
            !meanwhile
                .any(|&at| at >= from && self.call(at).changed().any(|buffer| buffer == own.buffer))
        };
        self.scores.iter().all(is_unseen)
            && found.inputs().iter().all(is_steady)
            && self.replaced.iter().all(|&at| nodes[at].stream == nodes[first].stream)
    }
}
