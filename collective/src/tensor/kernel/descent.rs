//! The optimizers' passes over weights, their state and a gradient.

use super::isa::{Isa, Kernel, Level};

/// One step of an optimizer, with all that is the same for every element worked out. `decay` adds that multiple of a
/// weight to its gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Descent {
    Plain { rate: f32, decay: f32 },
    Momentum { rate: f32, decay: f32, momentum: f32, gain: f32, is_nesterov: bool },
    Adagrad { rate: f32, decay: f32, epsilon: f32 },
    Adam { rate: f32, decay: f32, shrink: f32, gains: [f32; 2], beta2: f32, epsilon: f32 },
}

impl Descent {
    /// Of `state`, momentum and Adagrad use the first and Adam both. Those must be as long as `weights`.
    pub fn apply(self, weights: &mut [f32], state: [&mut [f32]; 2], gradient: &[f32]) {
        assert_eq!(weights.len(), gradient.len());
        Level::best().run(Descend { descent: self, weights, state, gradient });
    }
}

struct Descend<'a> {
    descent: Descent,
    weights: &'a mut [f32],
    state: [&'a mut [f32]; 2],
    gradient: &'a [f32],
}

impl Kernel for Descend<'_> {
    #[inline(always)]
    fn run(self, _: impl Isa) {
        let Self { descent, weights, state: [first, second], gradient } = self;
        let len = weights.len();
        let elements = weights.iter_mut().zip(gradient);
        match descent {
            Descent::Plain { rate, decay } => {
                for (weight, gradient) in elements {
                    *weight -= rate * (gradient + decay * *weight);
                }
            }
            Descent::Momentum { rate, decay, momentum, gain, is_nesterov } => {
                for ((weight, gradient), velocity) in elements.zip(&mut first[..len]) {
                    let gradient = gradient + decay * *weight;
                    *velocity = momentum * *velocity + gain * gradient;
                    *weight -= rate * if is_nesterov { gradient + momentum * *velocity } else { *velocity };
                }
            }
            Descent::Adagrad { rate, decay, epsilon } => {
                for ((weight, gradient), sum) in elements.zip(&mut first[..len]) {
                    let gradient = gradient + decay * *weight;
                    *sum += gradient * gradient;
                    *weight -= rate * gradient / (sum.sqrt() + epsilon);
                }
            }
            Descent::Adam { rate, decay, shrink, gains, beta2, epsilon } => {
                for (((weight, gradient), mean), square) in elements.zip(&mut first[..len]).zip(&mut second[..len]) {
                    let gradient = gradient + decay * *weight;
                    *mean += gains[0] * (gradient - *mean);
                    *square = beta2 * *square + gains[1] * gradient * gradient;
                    *weight = shrink * *weight - rate * *mean / (square.sqrt() + epsilon);
                }
            }
        }
    }
}

/// `sum += factor * values`
pub(crate) fn add_multiple(sum: &mut [f32], factor: f32, values: &[f32]) {
    assert_eq!(sum.len(), values.len());
    Level::best().run(AddMultiple(sum, factor, values));
}

struct AddMultiple<'a>(&'a mut [f32], f32, &'a [f32]);

impl Kernel for AddMultiple<'_> {
    #[inline(always)]
    fn run(self, _: impl Isa) {
        for (sum, value) in self.0.iter_mut().zip(self.2) {
            *sum += self.1 * value;
        }
    }
}
