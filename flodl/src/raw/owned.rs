//! Arguments and results that outlive a call.

use super::{GeneratorHandle, Handle, List, ToValue, Value, View};
use crate::device::Device;
use crate::scalar::Scalar;

/// Like a [`Value`], but it owns what it refers to. Lists do not nest.
#[derive(Clone)]
pub enum Owned {
    None,
    Number(Scalar),
    Device(Device),
    Text(String),
    Generator(GeneratorHandle),
    Tensor(Handle),
    List(Vec<Owned>),
}

impl Owned {
    pub fn of(value: &Value<'_>) -> Option<Self> {
        Some(match value.view() {
            View::None => Self::None,
            View::Number(number) => Self::Number(number),
            View::Device(device) => Self::Device(device),
            View::Text(text) => Self::Text(String::from_utf8_lossy(text).into_owned()),
            View::Generator(generator) => Self::Generator(generator.clone()),
            View::Tensor(tensor) => Self::Tensor(tensor.clone()),
            View::List(items) => Self::List(items.iter().map(Self::of).collect::<Option<_>>()?),
            View::Other => return None,
        })
    }

    /// Lends them all as values.
    pub fn lend<R>(all: &[Self], borrower: impl FnOnce(&[Value<'_>]) -> R) -> R {
        let lists = Vec::from_iter(all.iter().map(|owned| match owned {
            Self::List(items) => Some(List::of(items)),
            _ => None,
        }));
        let values = all.iter().zip(&lists);
        borrower(&Vec::from_iter(
            values.map(|(owned, list)| list.as_ref().map_or(owned.to_value(), List::to_value)),
        ))
    }

    /// The tensors among them, those in lists too.
    pub fn tensors(all: &[Self]) -> Vec<Handle> {
        Self::into_places(all.to_vec()).into_iter().flatten().collect()
    }

    /// In the order of [`Value::each_place`].
    pub fn into_places(all: Vec<Self>) -> Vec<Option<Handle>> {
        let each = all.into_iter().flat_map(|owned| match owned {
            Self::Tensor(tensor) => vec![Some(tensor)],
            Self::List(items) => Self::into_places(items),
            _ => vec![None],
        });
        each.collect()
    }
}

/// For any but a list, which needs [`Owned::lend`].
impl ToValue for Owned {
    fn to_value(&self) -> Value<'_> {
        match self {
            Self::None | Self::List(_) => None::<bool>.to_value(),
            Self::Number(number) => number.to_value(),
            Self::Device(device) => device.to_value(),
            Self::Text(text) => text.as_str().to_value(),
            Self::Generator(generator) => generator.to_value(),
            Self::Tensor(tensor) => tensor.to_value(),
        }
    }
}
