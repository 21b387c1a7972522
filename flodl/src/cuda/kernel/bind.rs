//! Whether arguments suit a kernel's parameters, and what a launch is then given.

use super::argument::{Argument, Fields, Given};
use super::signature::{Access, Kind, Parameter, Signature};
use super::tensor_map::UNIT;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::cuda::kernel::Binding;
use crate::raw::switch::Switch;
use crate::{DType, Device, Tensor};

/// The size and the least alignment of a `CUtensorMap`.
const TENSOR_MAP: (usize, usize) = (128, 64);
const WORD: usize = size_of::<u64>();

impl Signature {
    pub fn bind<'a>(
        &self,
        arguments: &[&'a dyn Argument],
        device: Device,
        site: Site,
    ) -> Result<Vec<Binding<'a>>> {
        self.pair("argument", arguments, site, |parameter, given| {
            parameter.bind(given, device, site)
        })
    }

    fn pair<'a, T>(
        &self,
        noun: &str,
        arguments: &[&'a dyn Argument],
        site: Site,
        mut bind: impl FnMut(&Parameter, Given<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (wanted, given) = (self.0.len(), arguments.len());
        ensure!(wanted == given, site, InvalidArgument, "got {given} {noun}s for {wanted}: {self}");
        let each = self.0.iter().zip(arguments).zip(1..).map(|((parameter, &argument), number)| {
            bind(parameter, argument.given())
                .map_err(|error| error.within(format_args!("{noun} {number} is {parameter}")))
        });
        each.collect()
    }
}

impl Parameter {
    fn bind<'a>(&self, given: Given<'a>, device: Device, site: Site) -> Result<Binding<'a>> {
        let pointer = |tensor: &'a Tensor, is_written| {
            if is_written { Binding::Written(&tensor.0) } else { Binding::Read(&tensor.0) }
        };
        let got = match (self.access, given) {
            (Access::Value, Given::Number { dtype, bits, .. }) if self.holds(dtype) => return Ok(Binding::Bits(bits)),
            (Access::Value, Given::Struct(fields)) if self.kind == Kind::Struct => {
                let mut words = vec![Binding::Bits(0); self.size.div_ceil(WORD)];
                return self.fill(&mut words, 0, fields, device, site).map(|()| Binding::Struct(words));
            }
            (Access::Value, Given::Map(map)) if self.size == TENSOR_MAP.0 && self.alignment >= TENSOR_MAP.1 => {
                check_use(map.tensor, UNIT, device, site)?;
                return Ok(Binding::Map(Box::new(pointer(map.tensor, map.is_written)), map.bits(site)?));
            }
            (Access::Read | Access::Write, Given::Null) => return Ok(Binding::Bits(0)),
            (Access::Read | Access::Write, Given::Tensor(tensor)) => {
                let got = || tensor.0.summary();
                ensure!(self.kind == Kind::Other || self.holds(tensor.dtype()), site, DType, "got {}", got());
                check_use(tensor, self.alignment, device, site)?;
                ensure!(tensor.is_contiguous(), site, Shape, "{} is not contiguous", got());
                return Ok(pointer(tensor, self.access == Access::Write));
            }
            (Access::Value, Given::Struct(_)) if self.kind == Kind::Other => {
                "fields, but the compiler can tell only those of a plain struct of at most 64, in C++20".to_owned()
            }
            (_, Given::Number { name, .. }) => name.to_owned(),
            (_, Given::Tensor(tensor)) => tensor.0.summary(),
            (_, Given::Null) => "None".to_owned(),
            (_, Given::Struct(_)) => "a struct's fields".to_owned(),
            (_, Given::Map(_)) => "a tensor map".to_owned(),
        };
        Err(site.error(ErrorKind::DType, format!("got {got}")))
    }

    /// Signs do not count, since tensors have few unsigned types.
    fn holds(&self, dtype: DType) -> bool {
        (self.kind, self.size) == (Kind::of(dtype), dtype.size())
    }

    /// Lays this struct out from byte `start` of `words`, as C does.
    fn fill<'a>(
        &self,
        words: &mut [Binding<'a>],
        start: usize,
        fields: Fields<'a>,
        device: Device,
        site: Site,
    ) -> Result<()> {
        let place = |end: usize, field: &Parameter| match field.access {
            Access::Value => (end.next_multiple_of(field.alignment), field.size),
            _ => (end.next_multiple_of(WORD), WORD),
        };
        let (end, alignment) = self.fields.0.iter().fold((0, 1), |(end, alignment), field| {
            let (at, size) = place(end, field);
            (at + size, place(1, field).0.max(alignment))
        });
        let is_plain =
            end.next_multiple_of(self.alignment) == self.size && alignment <= self.alignment;
        ensure!(
            is_plain,
            site,
            Unsupported,
            "its fields do not lie where their types put them; it may be packed, or have bit-fields"
        );
        let mut end = 0;
        let filled = self.fields.pair("field", fields.0, site, |field, given| {
            let (at, size) = place(end, field);
            end = at + size;
            let at = start + at;
            if let (Kind::Struct, Given::Struct(inner)) = (field.kind, given) {
                return field.fill(words, at, inner, device, site);
            }
            match (field.bind(given, device, site)?, &mut words[at / WORD]) {
                (Binding::Bits(bits), Binding::Bits(word)) => {
                    *word |= (bits & u64::MAX >> (64 - 8 * size)) << (8 * (at % WORD))
                }
                (Binding::Map(..), _) => {
                    return Err(site.error(
                        ErrorKind::Unsupported,
                        "a tensor map must be a parameter of its own",
                    ));
                }
                (pointer, word) => *word = pointer,
            }
            Ok(())
        });
        filled.map(drop)
    }
}

fn check_use(tensor: &Tensor, alignment: usize, device: Device, site: Site) -> Result<()> {
    let got = || tensor.0.summary();
    ensure!(tensor.device() == device, site, Device, "the kernel is on {device}; got {}", got());
    ensure!(
        tensor.numel() == 0 || tensor.address().addr().is_multiple_of(alignment),
        site,
        InvalidArgument,
        "{} does not start at a multiple of {alignment} bytes",
        got()
    );
    ensure!(
        !(tensor.requires_grad() && Switch::Grad.is_on()),
        site,
        Autograd,
        "{} requires a gradient, which a kernel would lose; launch it in an `autograd::Function` or under `no_grad`",
        got()
    );
    Ok(())
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::super::{Kernel, TensorMap};
    use super::*;

    fn signature(parameters: &str) -> Result<Signature> {
        let source = format!(
            "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n#include <flodl.cuh>\n\
             struct Inner {{ char b; short c; }};\n\
             struct Outer {{ char a; Inner inner; const float* x; half h[2]; int* out; }};\n\
             struct Bits {{ int a : 4, b : 4; }}; struct Many {{ int all[100]; }}; union Either {{ int a; float b; }};\n\
             extern \"C\" __global__ void sample({parameters}) {{}}"
        );
        Ok(Kernel::builder(&source, "sample").compile((9, 0), Site::here("test"))?.signature)
    }

    #[test]
    fn every_kind_of_parameter_is_told_from_the_source() -> Result<()> {
        let all = "const float* __restrict__ a, half* b, const nv_bfloat16* c, volatile int* d, \
            const void* e, float4* f, const int64_t g, uint8_t h, double i, bool j, float2 k";
        let expected = "(*const f32, *mut f16, *const bf16, *mut i32, *const [1 bytes], \
            *mut [16 bytes], i64, i8, f64, bool, struct(f32, f32))";
        assert_eq!(signature(all)?.to_string(), expected);
        assert_eq!(signature("")?.to_string(), "()");
        Ok(())
    }

    #[test]
    fn each_wrong_argument_is_named() -> Result<()> {
        let signature = signature("const float* x, float4* y, int n")?;
        let x = Tensor::zeros(&[8, 2], Default::default())?;
        let refusal = |arguments: &[&dyn Argument], device| {
            let error = signature.bind(arguments, device, Site::here("test")).err().unwrap();
            format!("{:?}: {}", error.kind(), error.message())
        };
        let (wide, turned) = (x.to_dtype(DType::F64)?, x.transpose(0, 1)?);
        let (shifted, trained) = (x.narrow(0, 1, 2)?, x.detach()?.with_grad()?);
        let cases: [(&[&dyn Argument], &str); 9] = [
            (
                &[&x, &x],
                "InvalidArgument: got 2 arguments for 3: (*const f32, *mut [16 bytes], i32)",
            ),
            (&[&wide, &x, &1], "DType: argument 1 is *const f32: got f64[8, 2] on cpu"),
            (&[&x, &x, &1_usize], "DType: argument 3 is i32: got usize"),
            (&[&x, &x, &1.0_f32], "DType: argument 3 is i32: got f32"),
            (&[&x, &x, &x], "DType: argument 3 is i32: got f32[8, 2]"),
            (&[&x, &0_i64, &1], "DType: argument 2 is *mut [16 bytes]: got i64"),
            (
                &[&turned, &x, &1],
                "Shape: argument 1 is *const f32: f32[2, 8] on cpu is not contiguous",
            ),
            (&[&x, &shifted, &1], "InvalidArgument: argument 2"),
            (&[&trained, &x, &1], "Autograd: argument 1"),
        ];
        for (arguments, expected) in cases {
            let found = refusal(arguments, Device::Cpu);
            assert!(found.starts_with(expected), "{found}");
        }
        assert!(refusal(&[&x, &x, &1], Device::Cuda(0)).starts_with("Device: argument 1"));

        let bound =
            signature.bind(&[&None::<Tensor>, &wide, &-2], Device::Cpu, Site::here("test"))?;
        assert!(
            matches!(bound[..], [Binding::Bits(0), Binding::Written(_), Binding::Bits(bits)] if bits as i32 == -2)
        );
        Ok(())
    }

    #[test]
    fn a_structs_fields_are_checked_and_lie_where_c_puts_them() -> Result<()> {
        let (site, signature) =
            (Site::here("test"), signature("Outer outer, Bits bits, Many many, Either either")?);
        let outer = "struct(i8, struct(i8, i16), *const f32, f16, f16, *mut i32)";
        assert_eq!(
            signature.to_string(),
            format!("({outer}, struct(i32, i32), [400 bytes], [4 bytes])")
        );
        let (x, one) = (Tensor::zeros(&[2], Default::default())?, crate::f16::ONE);
        let inner = Fields(&[&-1_i8, &3_i16]);
        let bind = |at: usize, fields: &[&dyn Argument]| {
            let words = signature.0[at].bind(Given::Struct(Fields(fields)), Device::Cpu, site)?;
            let Binding::Struct(words) = words else { panic!("expected a struct") };
            Ok::<_, crate::Error>(Vec::from_iter(
                words
                    .iter()
                    .map(|word| if let Binding::Bits(bits) = word { Some(*bits) } else { None }),
            ))
        };
        let words = bind(0, &[&1_i8, &inner, &x, &one, &one, &None::<Tensor>])?;
        assert_eq!(words, [Some(0x0003_00ff_0001), None, Some(0x3c00_3c00), Some(0)]);
        let cases: [(_, &[&dyn Argument], _); 4] = [
            (0, &[&1_i8, &inner, &x, &one, &one, &x], "field 6 is *mut i32: got f32[2]"),
            (0, &[&1_i8, &inner], "got 2 fields for 6"),
            (1, &[&1, &2], "bit-fields"),
            (2, &[&1], "at most 64"),
        ];
        for (at, fields, words) in cases {
            let error = bind(at, fields).unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
        Ok(())
    }

    #[test]
    fn a_tensor_map_is_checked_against_the_copy_engines_rules() -> Result<()> {
        let signature = signature("const __grid_constant__ flodl::TensorMap map")?;
        let bind = |map: TensorMap<'_>| match &signature.bind(
            &[&map],
            Device::Cpu,
            Site::here("test"),
        )?[..]
        {
            [Binding::Map(_, bits)] => Ok::<_, crate::Error>(*bits),
            _ => panic!("expected a map"),
        };
        let x = Tensor::zeros(&[8, 64], Default::default())?;
        assert_eq!(
            bind(TensorMap::reading(&x.narrow(1, 4, 40)?, &[2, 32]).swizzle(128))?,
            128 << 48 | 2 << 9 | 32
        );
        let (turned, shifted) = (x.transpose(0, 1)?, x.narrow(1, 1, 8)?);
        for (map, words) in [
            (TensorMap::reading(&x, &[8]), "a side for each"),
            (TensorMap::reading(&x, &[257, 4]), "1 to 256"),
            (TensorMap::reading(&x, &[1, 3]), "12 bytes"),
            (TensorMap::reading(&x, &[1, 64]).swizzle(128), "256 bytes"),
            (TensorMap::reading(&x, &[1, 4]).swizzle(16), "the swizzle is 16"),
            (TensorMap::writing(&turned, &[4, 4]), "the last must be 1"),
            (TensorMap::writing(&shifted, &[4, 4]), "multiple of 16 bytes"),
        ] {
            let error = bind(map).unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
        Ok(())
    }
}
