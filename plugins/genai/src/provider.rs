//! `gen_ai.provider.name`.

use spanloom_plugin::{TableView, key};

/// The conventions define no provider for an engine that you run yourself.
pub(crate) const SELF_HOSTED: &str = "self_hosted";

/// Host name suffixes, each with the conventions' provider name.
const HOSTS: [(&str, &str); 26] = [
    ("api.openai.com", "openai"),
    ("api.anthropic.com", "anthropic"),
    ("openai.azure.com", "azure.ai.openai"),
    ("cognitiveservices.azure.com", "azure.ai.openai"),
    ("services.ai.azure.com", "azure.ai.inference"),
    ("models.ai.azure.com", "azure.ai.inference"),
    ("generativelanguage.googleapis.com", "gcp.gemini"),
    ("aiplatform.googleapis.com", "gcp.vertex_ai"),
    ("api.cohere.com", "cohere"),
    ("api.cohere.ai", "cohere"),
    ("api.deepseek.com", "deepseek"),
    ("api.groq.com", "groq"),
    ("api.mistral.ai", "mistral_ai"),
    ("api.perplexity.ai", "perplexity"),
    ("api.x.ai", "x_ai"),
    ("ml.cloud.ibm.com", "ibm.watsonx.ai"),
    // The conventions have no value for these.
    ("api.cerebras.ai", "cerebras"),
    ("api.fireworks.ai", "fireworks"),
    ("api.minimax.io", "minimax"),
    ("api.moonshot.ai", "moonshotai"),
    ("api.novita.ai", "novita"),
    ("api.together.xyz", "together"),
    ("api.voyageai.com", "voyageai"),
    ("api.z.ai", "zai"),
    ("inference.baseten.co", "baseten"),
    ("openrouter.ai", "openrouter"),
];

pub(crate) fn of_request<'a>(facts: TableView<'a>, setting: Option<&'a str>) -> &'a str {
    (facts.text(key!("llm.provider")).or(setting))
        .or_else(|| of_host(facts.text(key!("upstream.address"))?))
        .or_else(|| of_host(facts.text(key!("upstream.host"))?))
        .or_else(|| facts.text(key!("llm.response.server")))
        .unwrap_or(SELF_HOSTED)
}

/// Like `of_request`, but `None` unless the provider is known to be a cloud provider.
pub(crate) fn cloud<'a>(facts: TableView<'a>, setting: Option<&'a str>) -> Option<&'a str> {
    let provider = of_request(facts, setting);
    let is_guessed = || {
        let hosts = [key!("upstream.address"), key!("upstream.host")]
            .map(|key| facts.text(key).and_then(of_host));
        facts.get(key!("llm.response.is_server_guessed")).is_some()
            && facts.text(key!("llm.provider")).or(setting).is_none()
            && hosts == [None; 2]
    };
    Some(provider).filter(|provider| is_cloud(provider) && !is_guessed())
}

/// The cloud provider of a client's span. A client's tracer names its SDK's vendor whichever server it calls,
/// so the address takes precedence.
pub(crate) fn cloud_of_client(named: &str, address: Option<String>) -> Option<&str> {
    if let Some(address) = address {
        return of_host(&address);
    }
    // Vercel's AI SDK adds the API, as in `openai.chat`.
    let maker = named.split('.').next().unwrap_or(named);
    let older_names = [
        ("google", "gcp.gemini"),
        ("gemini", "gcp.gemini"),
        ("vertex_ai", "gcp.vertex_ai"),
        ("aws", "aws.bedrock"),
        ("azure", "azure.ai.openai"),
        ("az.ai.openai", "azure.ai.openai"),
        ("mistralai", "mistral_ai"),
        ("xai", "x_ai"),
    ];
    let names = older_names
        .into_iter()
        .chain(clouds().map(|name| (name, name)));
    let find = |wanted: &str| {
        names
            .clone()
            .find(|(known, _)| known.eq_ignore_ascii_case(wanted))
    };
    find(named).or_else(|| find(maker)).map(|(_, name)| name)
}

fn clouds() -> impl Iterator<Item = &'static str> + Clone {
    HOSTS
        .into_iter()
        .map(|(_, name)| name)
        .chain(["aws.bedrock", "gcp.gen_ai"])
}

fn is_cloud(provider: &str) -> bool {
    provider != SELF_HOSTED && clouds().any(|name| name == provider)
}

fn of_host(host: &str) -> Option<&'static str> {
    if host.starts_with("bedrock") && host.ends_with(".amazonaws.com") {
        return Some("aws.bedrock");
    }
    let is_under = |end: &str| {
        // Vertex AI puts a region before its name, with a hyphen.
        (host.strip_suffix(end))
            .is_some_and(|start| start.is_empty() || start.ends_with(['.', '-']))
    };
    Some(HOSTS.iter().find(|(end, _)| is_under(end))?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_names_its_provider_in_any_region() {
        for (host, provider) in [
            ("eu.api.openai.com", Some("openai")),
            ("shop.openai.azure.com", Some("azure.ai.openai")),
            (
                "europe-west4-aiplatform.googleapis.com",
                Some("gcp.vertex_ai"),
            ),
            (
                "bedrock-runtime.eu-west-1.amazonaws.com",
                Some("aws.bedrock"),
            ),
            ("ec2-1-2-3-4.compute.amazonaws.com", None),
            ("myapi.x.ai", None),
        ] {
            assert_eq!(of_host(host), provider, "{host}");
        }
    }
}
