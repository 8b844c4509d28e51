//! Typed setters for the facts of a request for images. They work as those of [`llm`](super::llm).
//!
//! ```
//! # let span = spanloom::SpanHandle::default();
//! span.image_request().model("sd").width(512).height(512).steps(20).guidance(7.5);
//! ```

use super::SpanHandle;
use super::llm::setters;

setters! {
    /// Sets what was asked. It comes from [`SpanHandle::image_request`].
    Request {
        /// The model asked for.
        model: &'a str => "image.request.model";
        /// In pixels.
        width: u64 => "image.request.width";
        /// In pixels.
        height: u64 => "image.request.height";
        /// How many images.
        count: u64 => "image.request.count";
        /// How many denoising steps.
        steps: u64 => "image.request.steps";
        /// The guidance scale.
        guidance: f64 => "image.request.guidance";
        /// The random seed.
        seed: i64 => "image.request.seed";
    }
}

impl Request<'_> {
    /// The prompt, which is content: the fact `image.request.prompt`.
    pub fn prompt(self, prompt: &str) -> Self {
        self.0.set_content_fact("image.request.prompt", prompt);
        self
    }
}

impl SpanHandle {
    /// Marks this span as a request for images, and returns the setters for what was asked.
    pub fn image_request(&self) -> Request<'_> {
        self.set_fact("image.operation", "generation");
        Request(self)
    }
}
