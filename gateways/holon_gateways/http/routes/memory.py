"""Memory."""

from fastapi import APIRouter

router = APIRouter(tags=["memory"])
