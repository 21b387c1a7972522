//! What a loop can do with numbers.

use crate::dtype::DType;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $source:literal, $cost:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Function {
            $($(#[$doc])* $name,)*
        }

        impl Function {
            /// Its CUDA source. `$0` is the first argument, and `$f` the suffix for `float`.
            pub fn source(self) -> &'static str {
                match self { $(Self::$name => $source,)* }
            }

            /// About how many instructions it takes.
            pub fn cost(self) -> usize {
                match self { $(Self::$name => $cost,)* }
            }
        }
    };
}

functions! {
    Add = "plus($0, $1)", 1;
    Sub = "minus($0, $1)", 1;
    Mul = "times($0, $1)", 1;
    Div = "$0 / $1", 8;
    Neg = "negated($0)", 1;
    /// Kernels are compiled to contract nothing by themselves, so that a value has the same bits
    /// wherever it is computed.
    MulAdd = "mul_add($0, $1, $2)", 1;
    Abs = "fabs$f($0)", 1;
    Floor = "floor$f($0)", 1;
    Ceil = "ceil$f($0)", 1;
    Maximum = "maximum($0, $1)", 2;
    Minimum = "minimum($0, $1)", 2;
    Sqrt = "sqrt$f($0)", 8;
    Rsqrt = "rsqrt$f($0)", 4;
    Exp = "exp$f($0)", 8;
    Exp2 = "exp2$f($0)", 4;
    Expm1 = "expm1$f($0)", 20;
    Log = "log$f($0)", 20;
    Log2 = "log2$f($0)", 20;
    Log1p = "log1p$f($0)", 20;
    Pow = "pow$f($0, $1)", 60;
    Sin = "sin$f($0)", 30;
    Cos = "cos$f($0)", 30;
    Tanh = "tanh$f($0)", 20;
    Erf = "erf$f($0)", 20;
    /// `QuickExp` and `QuickReciprocal` are good to about 1e-6, which is plenty for a result of 16 bits.
    QuickExp = "quick_exp($0)", 2;
    QuickReciprocal = "quick_reciprocal($0)", 1;
    /// The random number in `[0, 1)` for the seed `$0` and the element index `$1`.
    Uniform = "uniform($0, Index($1))", 20;
    Less = "$0 < $1", 1;
    LessOrEqual = "$0 <= $1", 1;
    Equal = "$0 == $1", 1;
    Not = "!$0", 1;
    And = "$0 & $1", 1;
    Or = "$0 | $1", 1;
    Xor = "$0 ^ $1", 1;
    /// `$0` if `$2` is true, or else `$1`.
    Choose = "$2 ? $0 : $1", 1;
    /// `$0`, with a device fault unless `$1` is true.
    Checked = "checked($0, $1)", 1;
    /// `$0`, unchanged. `$1` is an index along a scan's axis, which keeps the pieces of that axis from being reordered.
    InOrder = "$0", 0;
    /// `Count`, `Mean` and `Squares` extract the parts of a total of [`Fold::Moments`].
    Count = "spread_of($0).count", 1;
    Mean = "spread_of($0).mean", 1;
    /// The sum of the squared distances from the mean.
    Squares = "spread_of($0).squares", 1;
    /// Builds a total of moments from its count, mean and squares.
    Spread = "{$0, $1, $2}", 1;
}

impl Function {
    /// The type of its result, from that of its first argument.
    pub fn dtype(self, first: DType) -> DType {
        match self {
            Self::Less | Self::LessOrEqual | Self::Equal => DType::Bool,
            Self::Uniform => DType::F32,
            _ => first,
        }
    }
}

/// How a reduction combines numbers. Each has a type of the same name in `reduce.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Sum,
    Max,
    Min,
    /// The mean and the variance in one pass. Its total is three numbers, and cannot be stored as it is.
    Moments,
    /// A sum that has a result for each element: that of the elements so far, along one axis of a row.
    Scan,
}

impl Fold {
    /// The functions that take a total apart, unless it is a single number.
    pub fn parts(self) -> Option<[Function; 3]> {
        (self == Self::Moments).then_some([Function::Count, Function::Mean, Function::Squares])
    }
}
