//! says: Tensor` is not a module
//! says: make a tensor a `Parameter` or a `Buffer`

#[derive(flodl::Module)]
struct Scale {
    weight: flodl::Tensor,
}

fn main() {}
