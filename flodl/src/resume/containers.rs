//! Tensors and strings in lists, options, tuples and maps.
//!
//! A container of modules is a module, and so resumable already. Rust therefore allows no
//! `impl<T: Resumable> Resumable for Vec<T>`, and the items are listed here.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::str::FromStr;

use super::{Ledger, Resumable};
use crate::{Result, Tensor};

/// Something that a restore can make, where a container has nothing in its place.
trait Item: Resumable + Clone + 'static {
    fn blank() -> Result<Self>;

    /// A tensor is restored to the device of the one that it replaces.
    fn replacing(present: Option<&Self>) -> Result<Self> {
        present.cloned().map_or_else(Self::blank, Ok)
    }
}

impl Item for Tensor {
    fn blank() -> Result<Self> {
        Self::zeros(&[0], Default::default())
    }
}

impl<A: Item, B: Item> Item for (A, B)
where
    Self: Resumable,
{
    fn blank() -> Result<Self> {
        Ok((A::blank()?, B::blank()?))
    }
}

macro_rules! blank_by_default {
    ($($([$inner:ident])? $item:ident),*) => {$(
        impl$(<$inner: Clone + 'static>)? Item for $item$(<$inner>)? where Self: Resumable {
            fn blank() -> Result<Self> {
                Ok(Self::default())
            }
        }
    )*};
}

blank_by_default!(String, bool, i32, i64, u32, u64, usize, f32, f64, [T] Vec, [T] Option);

/// Saves the items, or returns the stored ones, of which there may be `most`.
fn exchange_items<T: Item>(
    items: &mut [T],
    most: usize,
    ledger: &mut Ledger,
) -> Result<Option<Vec<T>>> {
    let mut len = items.len();
    ledger.field("len", &mut len)?;
    if !ledger.is_restoring() {
        items.iter_mut().enumerate().try_for_each(|(index, item)| ledger.field(index, item))?;
        return Ok(None);
    }
    // Each item has an entry, but for an empty state dict in an `Option`.
    if len > most.min(ledger.entries_left().max(1)) {
        ledger.fault(format_args!("cannot have {len} items"));
        return Ok(None);
    }
    let restore = |index| {
        let mut item = T::replacing(items.get(index))?;
        ledger.field(index, &mut item).map(|()| item)
    };
    (0..len).map(restore).collect::<Result<_>>().map(Some)
}

macro_rules! lists {
    ($($item:ty),*) => {$(
        impl Resumable for Vec<$item> {
            fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                if let Some(stored) = exchange_items(self, usize::MAX, ledger)? {
                    ledger.displace(self, stored);
                }
                Ok(())
            }
        }
    )*};
}

macro_rules! options {
    ($($item:ty),*) => {$(
        impl Resumable for Option<$item> {
            fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                if let Some(mut stored) = exchange_items(self.as_mut_slice(), 1, ledger)? {
                    ledger.displace(self, stored.pop());
                }
                Ok(())
            }
        }
    )*};
}

macro_rules! lists_and_options {
    ($($item:ty),*) => {
        lists!($($item),*);
        options!($($item),*);
    };
}

lists_and_options! {
    Tensor, String, Vec<Tensor>, Vec<String>, (Tensor, Tensor), (String, String),
    (String, f32), (String, f64), (String, i64), (String, u64), (String, usize),
    (Tensor, f32), (Tensor, f64), (Tensor, i64), (f32, Tensor), (f64, Tensor)
}
lists!(Option<Tensor>, Option<String>);
options!((String, Tensor), Vec<(String, Tensor)>);

/// Saves the pairs, or returns the stored ones.
fn exchange_pairs<'a, K: Display + FromStr + 'a, V: Item>(
    pairs: impl Iterator<Item = (&'a K, &'a mut V)>,
    ledger: &mut Ledger,
) -> Result<Option<Vec<(K, V)>>> {
    let mut pairs = Vec::from_iter(pairs.map(|(key, value)| (key.to_string(), value)));
    pairs.sort_by(|a, b| a.0.cmp(&b.0));
    let names = Vec::from_iter(pairs.iter().map(|(name, _)| name));
    let mut names = serde_json::json!(names).to_string();
    ledger.field("keys", &mut names)?;
    if !ledger.is_restoring() {
        for (name, value) in pairs {
            ledger.field(format_args!("values.{name}"), value)?;
        }
        return Ok(None);
    }
    let Ok(names) = serde_json::from_str::<Vec<String>>(&names) else {
        ledger.fault("has keys that are no list of names");
        return Ok(None);
    };
    let (present, mut stored) = (BTreeMap::from_iter(pairs), Vec::new());
    for name in names {
        let mut value = V::replacing(present.get(&name).map(|value| &**value))?;
        ledger.field(format_args!("values.{name}"), &mut value)?;
        match name.parse() {
            Ok(key) => stored.push((key, value)),
            Err(_) => ledger.fault(format_args!("cannot have the key {name:?}")),
        }
    }
    Ok(Some(stored))
}

macro_rules! maps {
    ($($value:ty),*) => {$(
        maps!(@one [K: Display + FromStr + Ord + 'static] BTreeMap<K, $value>);
        maps!(@one [K: Display + FromStr + Eq + Hash + 'static, S: BuildHasher + Default + 'static]
            HashMap<K, $value, S>);
    )*};
    (@one [$($generics:tt)*] $map:ty) => {
        impl<$($generics)*> Resumable for $map {
            fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                if let Some(stored) = exchange_pairs(self.iter_mut(), ledger)? {
                    ledger.displace(self, Self::from_iter(stored));
                }
                Ok(())
            }
        }
    };
}

maps! {
    Tensor, String, Vec<Tensor>, Vec<String>, Option<Tensor>, (Tensor, Tensor), Vec<f32>, Vec<f64>,
    bool, i32, i64, u32, u64, usize, f32, f64
}

/// A concrete first member keeps these impls apart from a tuple of modules, so the other members may be any
/// `Resumable`.
macro_rules! tuples {
    ($($first:ty),*) => {$(
        tuples!(@one $first, B 1);
        tuples!(@one $first, B 1, C 2);
        tuples!(@one $first, B 1, C 2, D 3);
    )*};
    (@one $first:ty, $($member:ident $index:tt),*) => {
        impl<$($member: Resumable),*> Resumable for ($first, $($member),*) {
            fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                ledger.field(0, &mut self.0)?;
                $(ledger.field($index, &mut self.$index)?;)*
                Ok(())
            }
        }
    };
}

tuples!(Tensor, String, bool, i32, i64, u32, u64, usize, f32, f64);
