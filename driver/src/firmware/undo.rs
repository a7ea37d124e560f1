//! Teardown as a list. The same list undoes a half-made object and closes a whole one.

use std::sync::Arc;

use super::Commands;
use crate::Result;

type Step = Box<dyn FnOnce(&Commands) -> Result<()> + Send + Sync>;

/// Steps that run, newest first, when this is dropped.
pub(crate) struct Undo {
    commands: Arc<Commands>,
    steps: Vec<Step>,
}

impl Undo {
    pub fn new(commands: Arc<Commands>) -> Self {
        Self {
            commands,
            steps: Vec::new(),
        }
    }

    /// Adds a step that takes something back from the card.
    pub fn push(&mut self, step: impl FnOnce(&Commands) -> Result<()> + Send + Sync + 'static) {
        self.steps.push(Box::new(step));
    }

    /// Keeps `resource` until every later step has run.
    pub fn keep(&mut self, resource: impl Send + Sync + 'static) {
        self.push(move |_| {
            drop(resource);
            Ok(())
        });
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        while let Some(step) = self.steps.pop() {
            // The steps that remain free memory, which the card has not said it is done with.
            if let Err(error) = step(&self.commands) {
                self.commands.pci.fail(&error);
            }
        }
    }
}
