//! `inference.GRPCInferenceService/TraceSetting`.

use std::collections::BTreeMap;
use std::future::{Ready, ready};

use http::{Request, Response, StatusCode};
use http_body::Body;
use tonic::codec::CompressionEncoding;
use tonic::server::{Grpc, UnaryService};
use tonic::{Code, Status};

use super::settings::{self, KEYS, Refusal};
use super::{Admin, AdminBody, BoxError, MAX_REQUEST_BYTES};

const METHOD: &str = "/inference.GRPCInferenceService/TraceSetting";

/// `TraceSettingRequest`, and without the model `TraceSettingResponse`.
#[derive(prost::Message)]
struct Settings {
    #[prost(btree_map = "string, message", tag = "1")]
    settings: BTreeMap<String, Values>,
    #[prost(string, tag = "2")]
    model_name: String,
}

#[derive(PartialEq, prost::Message)]
struct Values {
    #[prost(string, repeated, tag = "1")]
    value: Vec<String>,
}

struct TraceSetting(Admin);

pub(super) async fn respond<B: Body<Error: Into<BoxError> + Send> + Send + 'static>(
    admin: Admin,
    request: Request<B>,
) -> Response<AdminBody> {
    let admitted = match request.uri().path() {
        METHOD => admin.admit(request.headers()).map_err(Status::from),
        _ => Err(Status::unimplemented(
            "the admin listener has TraceSetting and the health service alone; send the rest to the proxy",
        )),
    };
    let mut grpc = Grpc::new(tonic_prost::ProstCodec::default())
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let response = match admitted {
        Ok(()) => grpc.unary(TraceSetting(admin), request).await,
        Err(status) => status.into_http(),
    };
    response.map(AdminBody)
}

impl UnaryService<Settings> for TraceSetting {
    type Response = Settings;
    type Future = Ready<Result<tonic::Response<Settings>, Status>>;

    fn call(&mut self, request: tonic::Request<Settings>) -> Self::Future {
        let Settings {
            mut settings,
            model_name,
        } = request.into_inner();
        let reads = settings.is_empty();
        let changes = KEYS
            .into_iter()
            .filter_map(|key| Some((key, settings.remove(key)?.value)));
        let model = Some(&*model_name).filter(|name| !name.is_empty());
        let response = settings::exchange(&self.0.host, model, (!reads).then(|| changes.collect()))
            .map(|in_force| {
                let mut response = Settings::default();
                for (key, values) in in_force {
                    response
                        .settings
                        .entry(key.into())
                        .or_default()
                        .value
                        .extend(values);
                }
                tonic::Response::new(response)
            });
        ready(response.map_err(Status::from))
    }
}

impl From<Refusal> for Status {
    fn from(Refusal(status, message): Refusal) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_IMPLEMENTED => Code::Unimplemented,
            _ => Code::InvalidArgument,
        };
        Self::new(code, message)
    }
}
