"""A task file with the agent of `parcels` as a LangGraph graph.

It needs `pip install langgraph langchain-openai`. Its prompts are those of `parcels`.
"""

from typing import Any

from langchain_core.messages import HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from grpo_jax.examples import parcels

LOOK_UPS: list[Any] = [parcels.find_customer, parcels.get_order, parcels.track_parcel]


def build_graph(model: ChatOpenAI) -> Any:
    """Returns the usual graph, which goes between the model and its tools until it answers."""
    with_tools = model.bind_tools(LOOK_UPS)

    def call_model(state: MessagesState) -> dict[str, Any]:
        messages = [SystemMessage(parcels.SYSTEM_PROMPT), *state["messages"]]
        return {"messages": [with_tools.invoke(messages)]}

    graph = StateGraph(MessagesState)
    graph.add_node("model", call_model)
    graph.add_node("tools", ToolNode(LOOK_UPS))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile()


def agent(row: dict[str, Any], endpoint: Any) -> str:
    """Points the agent at the policy."""
    model = ChatOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, model=endpoint.model)
    state = build_graph(model).invoke({"messages": [HumanMessage(row["prompt"])]})
    return state["messages"][-1].content


REWARDS = parcels.REWARDS
