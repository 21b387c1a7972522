//! Mistakes are errors that name the operation, what it got and the caller's line.

use flodl::ErrorKind::{self, Autograd, DType, Index, InvalidArgument, Shape};
use flodl::nn::{BatchNorm2d, Conv2d, Dropout, Linear, Relu, Sequential, cross_entropy};
use flodl::testing::{cuda_test, test_opts};
use flodl::{BatchNormOptions, Complex, ConvOptions, Device, INFER, Module, Result, Tensor};
use serial_test::serial;

use crate::assert_fails;

#[track_caller]
fn check<T>(result: Result<T>, kind: ErrorKind, op: &str, words: &[&str]) {
    let error = assert_fails(result, kind, words);
    let here = std::panic::Location::caller();
    assert_eq!(error.op(), op);
    assert_eq!((error.location().file(), error.location().line()), (here.file(), here.line()));
    assert!(!error.message().contains("frame #"), "{error}");
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(shape, test_opts()).unwrap()
}

#[test]
#[serial]
fn shape_mistakes() {
    let (a, b) = (zeros(&[2, 3]), zeros(&[4, 5]));
    check(a.matmul(&b), Shape, "matmul", &["f32[2, 3]", "f32[4, 5]"]);
    check(&a + &b, Shape, "add", &["f32[2, 3]", "f32[4, 5]"]);
    check(a.relu() * &b, Shape, "mul", &["f32[4, 5]"]);
    check(a.add_(&b), Shape, "add_", &["f32[4, 5]"]);
    check(a.reshape(&[4, INFER]), Shape, "reshape", &["f32[2, 3]"]);
    check(a.reshape(&[INFER, INFER]), Shape, "reshape", &[]);
    check(a.expand(&[4, 3]), Shape, "expand", &[]);
    check(a.permute(&[0]), Shape, "permute", &[]);
    check(Tensor::cat(&[&a, &b], 0), Shape, "cat", &["f32[4, 5]"]);
    check(a.dims::<3>(), Shape, "dims", &["3 axes", "f32[2, 3]"]);
    check(a.max_pool2d(2), Shape, "max_pool2d", &["f32[2, 3]"]);
    check(flodl::nn::mse_loss(&zeros(&[2, 1]), &zeros(&[2])), Shape, "mse_loss", &["f32[2, 1]"]);
    check(cross_entropy(&a, &b), Shape, "cross_entropy", &["f32[4, 5]"]);
}

#[test]
#[serial]
fn dtype_mistakes() -> Result<()> {
    let a = zeros(&[2, 2]);
    let [double, long, half] =
        [flodl::DType::F64, flodl::DType::I64, flodl::DType::F16].map(|to| a.to_dtype(to).unwrap());
    check(a.matmul(&double), DType, "matmul", &["f32[2, 2]", "f64[2, 2]"]);
    check(long.mean(..), DType, "mean", &["i64[2, 2]"]);
    check(long.add_(0.5), DType, "add_", &["i64[2, 2]"]);
    check(long.softmax(0), DType, "softmax", &["i64[2, 2]"]);
    check(long.set_requires_grad(true), DType, "set_requires_grad", &["i64[2, 2]"]);
    check(a.index_select(0, &zeros(&[1])), DType, "index_select", &["f32[1]"]);
    check(cross_entropy(&a, &zeros(&[2])), DType, "cross_entropy", &["f32[2]"]);
    check(half.to(Device::Cpu)? * Complex::new(0.0, 1.0), DType, "mul", &["ComplexHalf"]);
    Ok(())
}

#[test]
#[serial]
fn axes_and_labels_out_of_range() -> Result<()> {
    let a = zeros(&[2, 3]);
    check(a.sum(2), Index, "sum", &["f32[2, 3]"]);
    check(a.size(-3), Index, "size", &["axis -3"]);
    check(a.size(isize::MIN), Index, "size", &[]);
    check(a.select(0, isize::MIN), Index, "select", &[]);
    let (logits, labels) = (a.to(Device::Cpu)?, Tensor::from_slice(&[0_i64, 3], &[2])?);
    check(cross_entropy(&logits, &labels), Index, "cross_entropy", &["3"]);
    Ok(())
}

#[test]
#[serial]
fn absurd_sizes_and_settings() {
    let (image, options) = (zeros(&[1, 1, 4, 4]), ConvOptions::default());
    check(Tensor::zeros(&[usize::MAX], test_opts()), Shape, "zeros", &["too large"]);
    check(Tensor::zeros(&[1 << 40, 1 << 40], test_opts()), Shape, "zeros", &["overflow"]);
    check(image.narrow(0, 0, usize::MAX), Shape, "narrow", &["too large"]);
    check(image.expand(&[usize::MAX; 4]), Shape, "expand", &["too large"]);
    check(image.conv2d(&image, None, options.stride(0)), InvalidArgument, "conv2d", &[]);
    check(image.conv2d(&image, None, options.padding(1 << 31)), InvalidArgument, "conv2d", &[]);
    check(image.dropout(f64::NAN, true), InvalidArgument, "dropout", &["NaN"]);
    check(Dropout::new(1.5), InvalidArgument, "Dropout::new", &["1.5"]);
    let uneven = Conv2d::builder(3, 4, 3).groups(2);
    check(uneven.build(), InvalidArgument, "Conv::new", &["2 groups"]);
    check(Conv2d::new(3, 4, 0), InvalidArgument, "Conv::new", &["kernel"]);
    assert!(image.max_pool2d(0).is_err() && image.chunk(0, 0).is_err());
    let long = flodl::DType::I64.into();
    check(Tensor::arange(1.0, 2.0, 0.25, long), InvalidArgument, "arange", &["0.25"]);
    check(Tensor::arange(0, i64::MIN, -1, long), InvalidArgument, "arange", &["2^61"]);
    assert!(Tensor::arange(0, 5, 0, test_opts()).is_err());
    assert!(Tensor::cat(&[] as &[Tensor], 0).is_err());
}

#[test]
#[serial]
fn a_layers_error_points_at_the_callers_line() -> Result<()> {
    let net = Sequential::new().with(Relu).with(Sequential::new().with(Linear::new(3, 2)?));
    let (conv, norm) = (Conv2d::new(3, 4, 1)?, BatchNorm2d::new(2)?);
    for layer in [&net as &dyn Module, &conv, &norm] {
        layer.move_to(test_opts().device)?;
    }
    check(net.forward(&zeros(&[5, 4])), Shape, "linear", &["f32[5, 4]", "f32[2, 3]"]);
    check(conv.forward(&zeros(&[1, 2, 4, 4])), Shape, "conv2d", &["f32[1, 2, 4, 4]"]);
    check(norm.forward(&zeros(&[5, 2])), Shape, "BatchNorm", &["[batch, 2, height, width]"]);
    check(norm.forward(&zeros(&[1, 2, 1, 1])), Shape, "batch_norm", &["more than one value"]);
    let matrix = zeros(&[2, 1]);
    let options = BatchNormOptions::default().running(Some((&matrix, &matrix)));
    check(zeros(&[4, 2]).batch_norm(true, options), Shape, "batch_norm", &["f32[2, 1]"]);
    let expanded = zeros(&[1]).expand(&[2])?;
    let options = options.running(Some((&expanded, &expanded)));
    check(zeros(&[4, 2]).batch_norm(false, options), InvalidArgument, "batch_norm", &[]);
    Ok(())
}

#[test]
fn a_gpu_that_is_not_there() {
    let (far, unavailable) = (Device::Cuda(256), ErrorKind::CudaUnavailable);
    let x = Tensor::zeros(&[1], Default::default()).unwrap();
    check(Tensor::zeros(&[1], far.into()), unavailable, "zeros", &[]);
    check(x.to(Device::Cuda(usize::MAX)), unavailable, "to", &[]);
    check(flodl::Generator::new(far, 0), unavailable, "Generator::new", &[]);
}

#[cuda_test]
fn device_mistakes() -> Result<()> {
    let kind = ErrorKind::Device;
    let (gpu, image) = (zeros(&[2, 2]), zeros(&[2, 2, 2, 2]));
    let (cpu, labels) = (gpu.to(Device::Cpu)?, Tensor::from_slice(&[0_i64, 1], &[2])?);
    check(&gpu + &cpu, kind, "add", &["on cuda:0", "on cpu"]);
    check(cpu.matmul(&gpu), kind, "matmul", &["on cuda:0", "on cpu"]);
    check(Linear::new(2, 2)?.forward(&gpu), kind, "linear", &["on cuda:0", "on cpu"]);
    check(Conv2d::new(2, 2, 1)?.forward(&image), kind, "conv2d", &["on cuda:0", "on cpu"]);
    check(BatchNorm2d::new(2)?.forward(&image), kind, "batch_norm", &["on cuda:0", "on cpu"]);
    check(cross_entropy(&gpu, &labels), kind, "cross_entropy", &["on cuda:0", "on cpu"]);
    check(flodl::Generator::new(Device::Cpu, 0)?.rand(&[1], test_opts()), kind, "rand", &[]);
    Ok(())
}

#[test]
#[serial]
fn advice_is_for_flodl_and_not_for_python() -> Result<()> {
    let x = zeros(&[2]).with_grad()?;
    check(&x * flodl::inference_mode(|| x.exp()), Autograd, "mul", &["`copy`"]);
    check(flodl::no_grad(|| x.sum(..))?.backward(), Autograd, "backward", &["`no_grad`"]);
    check(1.0 - x.gt(0)?, DType, "sub", &["`logical_not` inverts"]);
    let (grown, again) = (x.exp()?, x.exp()?.sum(..)?);
    grown.mul_(2)?;
    check(grown.sum(..)?.backward(), Autograd, "backward", &["optimizer's step"]);
    check(again.backward().and_then(|()| again.backward()), Autograd, "backward", &["`detach`"]);
    Ok(())
}

#[test]
fn a_foreign_error_keeps_its_type_and_gets_the_line_of_its_question_mark() {
    let (parse, line) = (|text: &str| -> Result<u8> { Ok(text.parse()?) }, line!());
    let error = parse("x").unwrap_err();
    assert_eq!((error.kind(), error.location().line()), (ErrorKind::Format, line));
    assert_eq!(error.clone().downcast_ref(), "x".parse::<u8>().err().as_ref());
    assert!(error.downcast_ref::<std::io::Error>().is_none());
}
