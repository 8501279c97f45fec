"""A task file with the agent of `parcels` in the OpenAI Agents SDK, which uses the Responses API.

It needs `pip install openai-agents`. Its prompts are those of `parcels`.
"""

from typing import Any

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

from grpo_jax.examples import parcels

SUPPORT_DESK = Agent(
    name="Support desk",
    instructions=parcels.SYSTEM_PROMPT,
    tools=[
        function_tool(parcels.find_customer),
        function_tool(parcels.get_order),
        function_tool(parcels.track_parcel),
    ],
)


async def agent(row: dict[str, Any], endpoint: Any) -> str:
    """Points the agent at the policy. Tracing is off, or the SDK would send each run to OpenAI."""
    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    config = RunConfig(model=endpoint.model, model_provider=provider, tracing_disabled=True)
    result = await Runner.run(SUPPORT_DESK, row["prompt"], run_config=config)
    return result.final_output


REWARDS = parcels.REWARDS
