//! The inputs, and what PyTorch made of them.

use flodl::{DType, Device, Result, Tensor};
use serde_json::Value;

use super::Inputs;

pub struct Fixture(Value);

impl Fixture {
    pub fn load() -> Self {
        let file = flate2::read::GzDecoder::new(&include_bytes!("pytorch.json.gz")[..]);
        Self(serde_json::from_reader(std::io::BufReader::new(file)).unwrap())
    }

    /// New leaves each time.
    pub fn inputs(&self, device: Device) -> Result<Inputs> {
        let entries = self.0["inputs"].as_object().unwrap().iter();
        entries
            .map(|(name, entry)| {
                let mut input = decode(entry)?.to(device)?.detach()?;
                if entry["contiguous"] == false {
                    input = input.transpose(0, 1)?.contiguous()?.transpose(0, 1)?.detach()?;
                }
                input.set_requires_grad(entry["requires_grad"] == true)?;
                Ok((name.clone(), input))
            })
            .collect()
    }

    /// A case's outputs, and the gradients of the inputs that got one.
    pub fn results(&self, case: &str) -> Result<(Vec<Tensor>, Inputs)> {
        let entry = &self.0["cases"][case.split_whitespace().collect::<String>()];
        assert!(entry.is_object(), "`{case}` is new: run scripts/make_fixtures.py");
        let gradients = entry["gradients"].as_object().unwrap().iter();
        Ok((
            entry["outputs"].as_array().unwrap().iter().map(decode).collect::<Result<_>>()?,
            gradients
                .map(|(name, grad)| Ok((name.clone(), decode(grad)?)))
                .collect::<Result<_>>()?,
        ))
    }
}

fn decode(entry: &Value) -> Result<Tensor> {
    let mut shape: Vec<usize> = serde_json::from_value(entry["shape"].clone()).unwrap();
    let words = entry["values"].as_str().unwrap().split_whitespace();
    let dtype = match entry["dtype"].as_str().unwrap() {
        "bool" => DType::Bool,
        "uint8" => DType::U8,
        "float16" => DType::F16,
        "bfloat16" => DType::BF16,
        "int32" => DType::I32,
        "int64" => DType::I64,
        "float32" => DType::F32,
        "float64" => DType::F64,
        "complex64" => DType::Complex64,
        other => panic!("the dtype {other} is new here"),
    };
    if !dtype.is_floating_point() && !dtype.is_complex() {
        let values: Vec<i64> = words.map(|word| word.parse().unwrap()).collect();
        return Tensor::from_slice(&values, &shape)?.to_dtype(dtype);
    }
    let values: Vec<f64> = words.map(|word| word.parse().unwrap()).collect();
    shape.extend(dtype.is_complex().then_some(2));
    let real = Tensor::from_slice(&values, &shape)?;
    if dtype.is_complex() { real.view_as_complex()? } else { real }.to_dtype(dtype)
}
