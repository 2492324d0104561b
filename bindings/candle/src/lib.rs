//! Data-parallel training of [candle](candle_core) models with [Sirtaki](sirtaki).
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//! use sirtaki_candle::{DistributedOptimizer, broadcast_variables};
//!
//! let world = sirtaki::init()?; // new
//! let variables = VarMap::new();
//! let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
//! broadcast_variables(&world, &variables, 0)?; // new
//! let optimizer = SGD::new(variables.all_vars(), 0.1)?;
//! let mut optimizer = DistributedOptimizer::wrap(optimizer, &world, &variables); // new
//!
//! let batch = Tensor::randn(0f32, 1.0, (64, 4), &Device::Cpu)?;
//! let batch = &batch.chunk(world.size(), 0)?[world.rank()]; // new
//! optimizer.backward_step(&model.forward(batch)?.sqr()?.mean_all()?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Variables are matched between ranks by their names in a [`VarMap`](candle_nn::VarMap), since tensor ids differ from
//! process to process. [`sirtaki_error`] finds Sirtaki's error inside one of candle's.
//!
//! [`Weights`] and [`AdamW`] are parts of the [`State`](sirtaki::training::State) of an elastic job.

#![warn(missing_debug_implementations)]

mod adamw;
mod buffer;
mod error;
mod optimizer;
mod parameter_server;
mod state;
mod variables;

pub use adamw::AdamW;
pub use buffer::TensorBuffer;
pub use error::sirtaki_error;
pub use optimizer::{DistributedConfig, DistributedOptimizer};
pub use parameter_server::ServerOptimizer;
pub use state::Weights;
pub use variables::broadcast_variables;
