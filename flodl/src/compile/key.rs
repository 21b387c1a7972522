//! What is known of a call before it runs.

use std::any::{Any, TypeId};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use crate::device::Device;
use crate::fusion::Target;
use crate::fusion::program::Buffer;
use crate::hooks::watcher;
use crate::raw::{Form, GeneratorScope, switch};
use crate::tensor::Tensor;

/// Copying this much takes about as long as launching a node without a graph.
pub(super) const LARGE_BYTES: usize = 8 * Target::LAUNCH_BYTES;

#[derive(Clone, PartialEq)]
pub(super) struct Key {
    /// A hash of all fields but `given` and `generator`. It is the first field, so that most comparisons end there.
    pub hash: u64,
    closure: TypeId,
    switches: u32,
    /// Which modules have hooks.
    hooks: u64,
    given: Given,
    generator: Option<GeneratorScope>,
    /// The lengths of the lists among the inputs.
    lengths: Vec<usize>,
    inputs: Vec<InputKey>,
}

/// The caller's key, and how to compare it with one of any type.
#[derive(Clone)]
pub(super) struct Given(Rc<dyn Any>, fn(&dyn Any, &dyn Any) -> bool);

impl Given {
    pub fn new<K: Eq + 'static>(key: K) -> Self {
        Self(Rc::new(key), |own, other| own.downcast_ref::<K>() == other.downcast_ref())
    }
}

impl PartialEq for Given {
    fn eq(&self, other: &Self) -> bool {
        self.1(&*self.0, &*other.0)
    }
}

#[derive(Clone, PartialEq, Hash)]
struct InputKey {
    form: Form,
    device: Device,
    /// The input may be used in place, and its address is not aligned for vector loads.
    is_misaligned: bool,
}

/// An input's form from its first element on. Contiguous tensors of one shape all have the same.
pub(super) fn input_form(input: &Tensor) -> Form {
    let mut form = Form::of(&input.0).at_start();
    if input.is_contiguous() {
        let (layout, mut stride) = (&mut form.layout, 1);
        for (size, own) in layout.sizes.iter().zip(&mut layout.strides).rev() {
            (*own, stride) = (stride, stride * size.max(&1));
        }
    }
    form
}

impl Key {
    pub fn new(
        closure: TypeId,
        given: Given,
        lengths: Vec<usize>,
        inputs: &[Tensor],
        first_in_place: usize,
    ) -> Self {
        let each = inputs.iter().enumerate().map(|(position, input)| {
            let form = input_form(input);
            let may_stay = position >= first_in_place || form.span() > LARGE_BYTES;
            let is_misaligned =
                may_stay && !input.address().addr().is_multiple_of(Buffer::ALIGNMENT);
            InputKey { form, device: input.device(), is_misaligned }
        });
        let (inputs, switches, mut hasher) =
            (each.collect(), switch::positions(), DefaultHasher::new());
        let hooks = watcher::fingerprint();
        (closure, switches, hooks, &lengths, &inputs).hash(&mut hasher);
        Self {
            hash: hasher.finish(),
            closure,
            switches,
            hooks,
            given,
            generator: GeneratorScope::current(),
            lengths,
            inputs,
        }
    }

    /// Whether they differ in their inputs alone.
    pub fn is_reshaped(&self, other: &Self) -> bool {
        (self.closure, self.switches, self.hooks) == (other.closure, other.switches, other.hooks)
            && self.given == other.given
            && self.inputs != other.inputs
    }

    pub fn shapes(&self) -> Vec<&[usize]> {
        self.inputs.iter().map(|input| &input.form.layout.sizes[..]).collect()
    }
}

#[test]
fn keys_are_compared_whole_and_by_type() {
    assert!(Given::new((1, "a")) == Given::new((1, "a")));
    assert!(Given::new((1, "a")) != Given::new((1, "b")) && Given::new(1_u8) != Given::new(1_i8));
}
