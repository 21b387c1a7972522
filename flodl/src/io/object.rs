//! What a PyTorch file holds.

use super::Named;
use super::source::Source;
use crate::error::{ErrorKind, Result, Site};
use crate::{Scalar, Tensor};

/// Each member repeats the keys above it.
const LONGEST_KEY: usize = 1000;

/// A Python value that is plain data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Object {
    /// `None`
    None,
    /// A `bool`, an `int` or a `float`.
    Number(Scalar),
    /// A `str`, the name of a dtype or a device, or the digits of an `int` beyond `i64`.
    Text(String),
    /// A tensor or a `Parameter`, on the CPU.
    Tensor(Tensor),
    /// A list, a tuple, a set or a `torch.Size`.
    List(Vec<Object>),
    /// A dict, in its order. Keys that are numbers, as in an optimizer's state, are written out.
    Dict(Vec<(String, Object)>),
}

impl Object {
    /// A dict's value, or a list's item by its position written out.
    #[track_caller]
    pub fn get(&self, key: &str) -> Result<&Self> {
        let site = Site::here("Object::get");
        let found = match self {
            Self::Dict(entries) => {
                entries.iter().find(|(own, _)| own == key).map(|(_, value)| value)
            }
            Self::List(items) => key.parse().ok().and_then(|index: usize| items.get(index)),
            _ => None,
        };
        found.ok_or_else(|| {
            let members = self.members().unwrap_or_default();
            let keys = Vec::from_iter(members.iter().take(20).map(|(key, _)| key));
            site.error(ErrorKind::Index, format!("there is no {key:?} among {keys:?}"))
        })
    }

    /// All tensors in nested dicts and lists, with their keys joined by dots. Anything else in them
    /// is an error.
    #[track_caller]
    pub fn state_dict(&self) -> Result<Vec<(String, Tensor)>> {
        let (site, mut tensors) = (Site::here("Object::state_dict"), Vec::new());
        let outcome = self.collect("", &mut tensors);
        outcome.map(|()| tensors).map_err(|fault| site.error(ErrorKind::Format, fault))
    }

    pub(super) fn tensors_of(&self, source: &Source<'_>) -> Result<Named> {
        let advice = "is no state dict; `read_pytorch` reads all of it";
        self.state_dict()
            .map_err(|error| source.malformed(format!("{advice}: {}", error.message())))
    }

    fn members(&self) -> Option<Vec<(String, &Self)>> {
        match self {
            Self::Dict(entries) => {
                Some(entries.iter().map(|(key, value)| (key.clone(), value)).collect())
            }
            Self::List(items) => {
                Some(items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect())
            }
            _ => None,
        }
    }

    fn collect(&self, prefix: &str, tensors: &mut Named) -> Result<(), String> {
        for (key, member) in
            self.members().ok_or_else(|| format!("{prefix:?} is no tensor in a dict"))?
        {
            let key = if prefix.is_empty() { key } else { format!("{prefix}.{key}") };
            if key.len() > LONGEST_KEY {
                return Err(format!("the key {key:.50}… has more than {LONGEST_KEY} bytes"));
            }
            match member {
                Self::Tensor(tensor) => tensors.push((key, tensor.clone())),
                _ => member.collect(&key, tensors)?,
            }
        }
        Ok(())
    }
}
