"""Mcp."""

from fastapi import APIRouter

router = APIRouter(tags=["mcp"])
