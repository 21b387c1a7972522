//! The collectives' results.

use flodl::distributed::{Backend, Group};
use flodl::metrics::Mean;
use flodl::prelude::*;
use flodl::testing::assert_close;
use flodl::{Complex, ErrorKind, Reduce};

use crate::assert_fails;
use crate::spawn::on_ranks;

/// `[6, 2]` and not contiguous, with other values on each rank.
fn of_rank(rank: usize, group: &Group, dtype: DType) -> Result<Tensor> {
    let values = (Tensor::arange(0, 12, 1, DType::I64.into())? * (rank + 1))?.remainder(5)?;
    values.to_dtype(dtype)?.to(group.device())?.reshape(&[2, 6])?.transpose(0, 1)
}

pub fn check_each(group: &Group) -> Result<()> {
    use DType::*;
    let (rank, size) = (group.rank(), group.size());
    for dtype in [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, Complex64, Complex128] {
        let all = (0..size).map(|rank| of_rank(rank, group, dtype)).collect::<Result<Vec<_>>>()?;
        let (own, stacked) = (of_rank(rank, group, dtype)?, Tensor::stack(&all, 0)?);
        assert!(group.all_gather(&own)?.equal(&stacked)?);
        assert!(group.broadcast(&own, size - 1)?.equal(&all[size - 1])?);
        if dtype == Bool || dtype == I16 {
            assert_fails(group.all_reduce(&own, Reduce::Sum), ErrorKind::DType, &["to_dtype"]);
            continue;
        }
        let mut cases = vec![(Reduce::Sum, stacked.sum(0)?)];
        if !dtype.is_complex() {
            cases.extend([
                (Reduce::Prod, stacked.prod(0)?),
                (Reduce::Amax, stacked.amax(0)?),
                (Reduce::Amin, stacked.amin(0)?),
            ]);
        }
        if dtype.is_complex() || dtype.is_floating_point() {
            cases.push((Reduce::Mean, stacked.mean(0)?));
        }
        for (how, expected) in cases {
            let expected = expected.to_dtype(dtype)?;
            assert_close(&group.all_reduce(&own, how)?, &expected);
            assert_close(&group.reduce_scatter(&own, how)?, &expected.split(6 / size, 0)?[rank]);
        }
        assert!(own.equal(&all[rank])?, "the input was changed");
    }
    for shape in [&[][..], &[0], &[3, 0], &[1]] {
        let one = Tensor::ones(shape, group.device().into())?;
        assert_close(&group.all_reduce(&one, Reduce::Sum)?, &(&one * size)?);
        assert_close(&group.all_gather(&one)?.select(0, 0)?, &one);
        assert_eq!(group.broadcast(&one, 0)?.device(), group.device());
    }
    let conjugate = Tensor::from_slice(&[Complex::new(1.0_f32, 2.0)], &[1])?.conj()?;
    assert_eq!(group.broadcast(&conjugate, 0)?.item::<Complex<f32>>()?, Complex::new(1.0, -2.0));

    let mean = Mean::new(group.device())?;
    mean.add(&Tensor::full(&[rank + 1], rank, group.device().into())?)?;
    assert!((group.take_mean(&mean)? - (size - 1) as f64 * 2.0 / 3.0).abs() < 1e-12);
    assert!(mean.value()?.is_nan());
    group.barrier()
}

#[test]
fn three_ranks_get_each_result_for_each_dtype() -> Result<()> {
    on_ranks(&[3], check_each)
}

#[test]
fn a_process_on_its_own_is_a_group_of_one() -> Result<()> {
    let group = Group::join()?;
    assert_eq!((group.rank(), group.size(), group.backend()), (0, 1, None));
    assert_fails(
        Group::builder().device(Device::Cpu).backend(Backend::Nccl).join(),
        ErrorKind::InvalidArgument,
        &["GPU"],
    );
    check_each(&group)
}

#[test]
fn calls_that_differ_are_named_on_every_rank_and_the_group_goes_on() -> Result<()> {
    on_ranks(&[2], |group| {
        let (rank, device) = (group.rank(), group.device());
        let differs = |result: Result<Tensor>, words: &[&str]| {
            assert_fails(result, ErrorKind::Distributed, words)
        };
        let ones =
            |length, dtype| Tensor::ones(&[length], TensorOptions::from(device).dtype(dtype));
        let x = ones(3, DType::F32)?;
        differs(
            group.all_reduce(&ones(3 + rank, DType::F32)?, Reduce::Sum),
            &["f32[3], and rank 1", "f32[4]"],
        );
        differs(group.all_gather(&ones(3, [DType::F32, DType::I32][rank])?), &["f32[3]", "i32[3]"]);
        differs(group.all_reduce(&x, [Reduce::Sum, Reduce::Amax][rank]), &["Sum", "Amax"]);
        differs(group.broadcast(&x, rank), &["from rank 0", "from rank 1"]);
        differs(
            if rank == 0 { group.all_gather(&x) } else { group.barrier().map(|()| x.clone()) },
            &["all_gather", "barrier"],
        );

        let mixed = group.all_gather(&if rank == 0 { x.clone() } else { x.copy()?.with_grad()? });
        assert_fails(mixed, [ErrorKind::Distributed, ErrorKind::Autograd][rank], &["detach"]);
        assert_fails(group.broadcast(&x, 2), ErrorKind::InvalidArgument, &["no rank 2"]);
        assert_fails(group.reduce_scatter(&x, Reduce::Sum), ErrorKind::Shape, &["[3]", "2 ranks"]);
        assert_close(&group.all_reduce(&x, Reduce::Sum)?, &(x * 2)?);
        Ok(())
    })
}

#[test]
fn a_barrier_waits_for_the_last_rank() -> Result<()> {
    on_ranks(&[2], |group| {
        let mark = crate::spawn::folder().join("late");
        if group.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(300));
            std::fs::write(&mark, "")?;
        }
        group.barrier()?;
        assert!(mark.exists());
        Ok(())
    })
}

#[test]
#[ignore = "scripts/check_distributed.py starts it beside Python"]
fn a_python_rank_takes_part() -> Result<()> {
    let group = Group::builder().device(Device::Cpu).python_ranks(true).join()?;
    let sum = group.all_reduce(&Tensor::from_slice(&[10.0_f32, 20.0], &[2])?, Reduce::Sum)?;
    assert_eq!(sum.to_vec::<f32>()?, [11.0, 22.0]);
    assert_eq!(group.broadcast(&sum, 1 - group.rank())?.to_vec::<f32>()?, [22.0, 44.0]);
    assert_fails(group.broadcast_module(&flodl::nn::Relu), ErrorKind::Unsupported, &["Python"]);
    group.barrier()
}
