//! A user's own values in a checkpoint. Each is a tensor there, so it comes back bit for bit.

use super::{Ledger, Resumable};
use crate::{Element, Result, Tensor};

/// Exchanges something that is stored as a row of `E`. `decode` gives none for a row that is not `what`.
fn exchange<T, E: Element>(
    (value, what): (&mut T, &str),
    ledger: &mut Ledger,
    encode: impl FnOnce(&T) -> Result<Tensor>,
    decode: impl FnOnce(Vec<E>) -> Option<T>,
) -> Result<()> {
    let Some(stored) = ledger.swap(|| encode(value))? else { return Ok(()) };
    let fits = stored.dtype() == E::DTYPE && stored.ndim() <= 1;
    match fits.then(|| stored.to_vec()).transpose()?.and_then(decode) {
        Some(decoded) => *value = decoded,
        None => {
            ledger.fault(format_args!("is {}{:?}, and no {what}", stored.dtype(), stored.shape()))
        }
    }
    Ok(())
}

fn row<E: Element>(values: impl Iterator<Item = E>) -> Result<Tensor> {
    let values = Vec::from_iter(values);
    Tensor::from_slice(&values, &[values.len()])
}

/// A number alone, in an `Option` or in a `Vec`, and the element that it is stored as. A `u64` keeps
/// its bits.
macro_rules! numbers {
    ($($number:ty as $stored:ty),*) => {$(
        #[allow(clippy::unnecessary_cast, clippy::unit_cmp)]
        const _: () = {
            fn decode(row: Vec<$stored>) -> Option<Vec<$number>> {
                let fits = |stored: &$stored| {
                    size_of::<$number>() == size_of::<$stored>() || *stored as $number as $stored == *stored
                };
                row.iter().all(fits).then(|| row.iter().map(|&stored| stored as $number).collect())
            }

            impl Resumable for $number {
                fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                    let encode = |number: &Self| Tensor::from_slice(&[*number as $stored], &[]);
                    let decode = |row| <[Self; 1]>::try_from(decode(row)?).ok().map(|[only]| only);
                    exchange((self, stringify!($number)), ledger, encode, decode)
                }
            }

            impl Resumable for Option<$number> {
                fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                    let encode = |number: &Self| row(number.iter().map(|&number| number as $stored));
                    let decode = |row| decode(row).filter(|row| row.len() <= 1).map(|mut row| row.pop());
                    exchange((self, stringify!(Option<$number>)), ledger, encode, decode)
                }
            }

            impl Resumable for Vec<$number> {
                fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
                    let encode = |numbers: &Self| row(numbers.iter().map(|&number| number as $stored));
                    exchange((self, stringify!(Vec<$number>)), ledger, encode, decode)
                }
            }
        };
    )*};
}

numbers! {
    bool as bool, u8 as u8, i8 as i8, i16 as i16, i32 as i32, i64 as i64, f32 as f32, f64 as f64,
    u16 as i64, u32 as i64, u64 as i64, usize as i64, isize as i64
}

impl Resumable for String {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        exchange((self, "text"), ledger, |text| row(text.bytes()), |row| Self::from_utf8(row).ok())
    }
}

/// A restore replaces the tensor by the stored one, of any shape and dtype, on the tensor's current device. A
/// [`Buffer`](crate::Buffer) is restored in place.
impl Resumable for Tensor {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        ledger.meet(self.device());
        if let Some(stored) = ledger.swap(|| Ok(self.clone()))? {
            let restored = stored.to(self.device())?.copy()?;
            restored.set_requires_grad(self.requires_grad())?;
            ledger.displace(self, restored);
        }
        Ok(())
    }
}

/// A state dict, such as the best weights so far. It is replaced by whatever is stored, on the CPU
/// and in the order of the keys.
impl Resumable for Vec<(String, Tensor)> {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        if !ledger.is_restoring() {
            return self.iter_mut().try_for_each(|(key, tensor)| ledger.field(key, tensor));
        }
        let copies = ledger.take_all().into_iter().map(|(key, tensor)| Ok((key, tensor.copy()?)));
        ledger.displace(self, copies.collect::<Result<_>>()?);
        Ok(())
    }
}
